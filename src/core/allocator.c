/* The caller's allocator, and the release of device memory. Host allocators align to 16 or 64 bytes, so a host block is
 * padded and aligned here, with the allocator's pointer stored immediately before it. */
#include "core/device.h"

#include <string.h>

affine_status affine_call_allocator(affine_device_state *device, size_t bytes, void *stream, void **memory)
{
    const affine_allocator *allocator = &device->allocator;
    const size_t padding = device->properties.has_host_memory ? sizeof(void *) + AFFINE_MAX_ALIGNMENT : 0;
    char *base = allocator->allocate(allocator->user, bytes + padding, stream);
    if (!base)
        return AFFINE_FAIL(AFFINE_ERROR_MEMORY, "the allocator returned NULL for %zu bytes", bytes + padding);
    const size_t misalignment = ((uintptr_t)base + padding) % AFFINE_MAX_ALIGNMENT;
    if (misalignment > padding) {
        (void)affine_fail(AFFINE_ERROR_ARGUMENT, "the allocator returned %p, which is not aligned to %d bytes",
                          (void *)base, AFFINE_MAX_ALIGNMENT);
        allocator->deallocate(allocator->user, base);
        return AFFINE_ERROR_ARGUMENT;
    }
    char *block = base + padding - misalignment;
    if (padding)
        memcpy(block - sizeof base, &base, sizeof base);
    *memory = block;
    return AFFINE_OK;
}

affine_deallocator affine_get_deallocator(const affine_device_state *device)
{
    return (affine_deallocator){
        .ops = device->ops,
        .device_index = device->device_index,
        .has_host_memory = device->properties.has_host_memory,
        .driver_context = device->driver_context,
        .allocator = device->allocator,
    };
}

static void release_block(const affine_deallocator *deallocator, void *memory)
{
    if (!deallocator->allocator.deallocate) {
        deallocator->ops->release(memory);
        return;
    }
    void *base = memory;
    if (deallocator->has_host_memory)
        memcpy(&base, (char *)memory - sizeof base, sizeof base);
    deallocator->allocator.deallocate(deallocator->allocator.user, base);
}

void affine_release(affine_deallocator deallocator, void *memory)
{
    if (!memory)
        return;
    void *(*const exchange_context)(void *) = deallocator.ops->exchange_context;
    void *previous_context = exchange_context ? exchange_context(deallocator.driver_context) : NULL;
    release_block(&deallocator, memory);
    if (exchange_context)
        exchange_context(previous_context);
}
