#include "cuda/shared_library.h"

#include <dlfcn.h>
#include <string.h>

bool affine_load_symbols(const char *soname, const affine_symbol *symbols, size_t symbol_count)
{
    void *library = dlopen(soname, RTLD_LAZY | RTLD_LOCAL);
    void *found = library;
    for (size_t i = 0; i < symbol_count && found; i++) {
        found = dlsym(library, symbols[i].name);
        memcpy(symbols[i].function_pointer, &found, sizeof found);
    }
    return found;
}
