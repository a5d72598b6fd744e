#include "context.h"
#include "dispatch/autotune.h"

affine_status affine_context_tune(affine_context *context, const affine_tune_options *options)
{
    AFFINE_WITH_DEVICE_GUARD(context, affine_autotune(&context->planner, options));
}
