/* Activation names. The functions are implemented in each device's epilogue and in src/reference. */
#include "core/dtype.h"

const char *affine_activation_name(affine_activation activation)
{
    static const char *const names[] = {
        [AFFINE_ACTIVATION_NONE] = "none",       [AFFINE_ACTIVATION_RELU] = "relu",
        [AFFINE_ACTIVATION_SIGMOID] = "sigmoid", [AFFINE_ACTIVATION_TANH] = "tanh",
        [AFFINE_ACTIVATION_GELU] = "gelu",       [AFFINE_ACTIVATION_GELU_TANH] = "gelu_tanh",
        [AFFINE_ACTIVATION_SILU] = "silu",
    };
    return (size_t)activation < AFFINE_COUNT(names) ? names[activation] : NULL;
}

affine_status affine_check_activation(affine_activation activation)
{
    if (!affine_activation_name(activation))
        return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "activation is %d, which is not an affine_activation",
                           (int)activation);
    return AFFINE_OK;
}
