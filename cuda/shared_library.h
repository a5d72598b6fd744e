/* Functions of a library that is opened at run time, so that programs also start without it. */
#ifndef AFFINE_CUDA_SHARED_LIBRARY_H
#define AFFINE_CUDA_SHARED_LIBRARY_H

#include "core/base.h"

typedef struct {
    const char *name;
    void *function_pointer; /* the address of the variable that receives the function */
} affine_symbol;

/* Opens the library for the life of the process and resolves every symbol. After a failure, dlerror has the reason. */
bool affine_load_symbols(const char *soname, const affine_symbol *symbols, size_t symbol_count);

#endif
