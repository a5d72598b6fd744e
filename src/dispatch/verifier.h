/* Checks a custom GPU kernel on a small problem before the heuristics first use it, unless it has passed its tests on
 * hardware of the same compute capability. Each code path of a kernel is checked once per process and device. */
#ifndef AFFINE_DISPATCH_VERIFIER_H
#define AFFINE_DISPATCH_VERIFIER_H

#include "core/device.h"

/* The operands of one context's checks. They are kept until the context is destroyed, because freeing GPU memory
 * synchronizes the device, which a graph capture does not allow. NULL means empty. */
typedef struct affine_verifier_memory {
    struct affine_tuning_operands *operands; /* of a GEMM kernel */
    affine_workspace block;                  /* of a chain kernel */
    struct affine_verifier_memory *next;
} affine_verifier_memory;

typedef struct {
    char text[512]; /* empty if the kernel passed */
} affine_verification_failure;

typedef struct affine_verification {
    const void *kernel;
    const char *name;
    int verified_compute_capability;
    /* A wrong result or a failed launch is reported in `failure`, with AFFINE_OK. */
    affine_status (*check)(affine_device_state *device, const struct affine_verification *verification,
                           affine_verifier_memory *memory, affine_verification_failure *failure);
    const void *argument;
    uint64_t code_path; /* each value is verified separately */
} affine_verification;

/* Returns AFFINE_ERROR_UNSUPPORTED, with the reason, if the kernel is not to be used. Any other error, such as out of
 * memory, says nothing about the kernel, and the next call checks it again. Thread-safe, and works during capture. */
affine_status affine_verify_once(affine_device_state *device, const affine_verification *verification, bool log,
                                 affine_verifier_memory **memory);
/* affine_verify_once for the device's chain kernel, on a small chain of this dtype. */
affine_status affine_verify_chain_kernel(affine_device_state *device, affine_dtype dtype, bool log,
                                         affine_verifier_memory **memory);
/* affine_verify_once for a GEMM kernel, on a small problem like `problem`. */
affine_status affine_verify_kernel(affine_device_state *device, const affine_kernel *kernel,
                                   const affine_problem *problem, bool log, affine_verifier_memory **memory);
/* Frees *memory and sets it to NULL. */
void affine_verifier_memory_clear(affine_verifier_memory **memory);

#endif
