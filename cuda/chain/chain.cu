/* The kernel `cuda.chain`: its limits, and the choice of the forward or the backward kernel. */
#include "cuda/chain/chain.cuh"
#include "cuda/kernel_table.h"

namespace affine::chain
{

affine_status launch_instance(affine_device_state *device, Instance instance, affine_launch_config launch,
                              const void *argument)
{
    unsigned &ready = affine_get_cuda_device(device)->chain_kernels_ready;
    if (!(ready & 1U << instance.index))
        AFFINE_TRY(affine_cuda_set_max_dynamic_smem(device, instance.function));
    ready |= 1U << instance.index;
    launch.function = instance.function;
    launch.use_pdl = device->properties.architecture >= 90;
    return affine_cuda_launch(device, &launch, argument);
}

namespace
{

bool supports(const affine_chain_params *params, const affine_device_properties *properties)
{
    if (properties->architecture < 80 || !affine_is_16_bit(params->x.dtype) || params->count > max_layers)
        return false;
    for (int i = 0; i < params->count; i++) {
        const affine_linear &layer = *params->layers[i];
        if (layer.gated || affine_min(layer.in_features, layer.out_features) == 0 ||
            affine_max(layer.in_features, layer.out_features) > max_chunks * chunk)
            return false;
    }
    return (params->pass == AFFINE_CHAIN_BACKWARD ? supports_backward : supports_forward)(*params, *properties);
}

/* A single layer's forward pass is already one launch. */
bool is_preferred(const affine_chain_params *params, const affine_device_properties *)
{
    return params->count >= 2 || params->pass == AFFINE_CHAIN_BACKWARD;
}

affine_status run(affine_device_state *device, const affine_chain_params *params)
{
    return (params->pass == AFFINE_CHAIN_BACKWARD ? run_backward : run_forward)(device, *params);
}

} // namespace
} // namespace affine::chain

const affine_chain_kernel affine_cuda_chain = {.name = "cuda.chain",
                                               .supports = affine::chain::supports,
                                               .is_preferred = affine::chain::is_preferred,
                                               .run = affine::chain::run};
