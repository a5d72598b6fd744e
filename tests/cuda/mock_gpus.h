/* Device properties of common GPUs, for tests that need none. */
#ifndef AFFINE_TESTS_CUDA_MOCK_GPUS_H
#define AFFINE_TESTS_CUDA_MOCK_GPUS_H

#include "cuda/runtime.h"

#define MOCK_GPU(name, sm_count, code, capability, smem_kib, l2_mib)                                                   \
    __attribute__((unused)) static const affine_device_properties name = {                                             \
        .processor_count = (sm_count),                                                                                 \
        .architecture = (code),                                                                                        \
        .compute_capability = (capability),                                                                            \
        .features = (capability) == 90 ? AFFINE_CUDA_SM90A : 0,                                                        \
        .shared_memory_bytes = (smem_kib) << 10,                                                                       \
        .l2_bytes = (l2_mib) << 20,                                                                                    \
        .is_asynchronous = true}

MOCK_GPU(t4, 40, 75, 75, 64, 4);
MOCK_GPU(a100, 108, 80, 80, 163, 40);
MOCK_GPU(rtx4090, 128, 80, 89, 99, 72);
MOCK_GPU(h100, 132, 90, 90, 227, 50);
MOCK_GPU(b200, 148, 100, 100, 227, 126);

#endif
