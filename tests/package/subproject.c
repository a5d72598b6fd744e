/* Built by a parent project with -ffast-math, which would make affine's SiLU(0.75) 0.5. */
#include <affine/affine.h>

int main(void)
{
    affine_context *context;
    float value = 0.75F;
    const affine_tensor tensor = {&value, .rank = 1, .shape = {1}};
    if (affine_context_create(&(affine_context_options){.device = AFFINE_DEVICE_CPU}, &context) ||
        affine_activate(context, AFFINE_ACTIVATION_SILU, &tensor, &tensor))
        return 1;
    affine_context_destroy(context);
    return value > 0.509383F && value < 0.509385F ? 0 : 1;
}
