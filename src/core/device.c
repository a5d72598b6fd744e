#include "core/device.h"

#include <string.h>

const affine_kernel *affine_find_kernel(const affine_device_ops *ops, const char *name)
{
    for (const affine_kernel *const *entry = ops->kernels; *entry; entry++)
        if (strcmp((*entry)->name, name) == 0)
            return *entry;
    return NULL;
}

affine_status affine_copy_bytes(affine_device_state *device, void *destination, const void *source, size_t size_bytes)
{
    if (!device->properties.has_host_memory)
        return device->ops->copy_bytes(device, destination, source, size_bytes);
    memcpy(destination, source, size_bytes);
    return AFFINE_OK;
}

affine_status affine_synchronize(affine_device_state *device)
{
    return device->properties.is_asynchronous ? device->ops->synchronize(device) : AFFINE_OK;
}
