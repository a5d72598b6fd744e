/* The thread-local error message. */
#include "core/base.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char last_error[1024];

const char *affine_last_error(void)
{
    return last_error;
}

affine_status affine_fail(affine_status status, const char *format, ...)
{
    char message[sizeof last_error]; /* The arguments may point into last_error. */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    memcpy(last_error, message, strlen(message) + 1);
    return status;
}
