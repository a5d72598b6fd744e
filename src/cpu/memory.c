/* Aligned host allocation. A header immediately before each block says how to free it. */
#include "cpu/kernel_table.h"
#include "cpu/operations.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { HUGE_PAGE = 2 << 20, LAZY_BYTES = 1 << 20, ARENA_BYTES = 8 * HUGE_PAGE, MIN_ARENA_BLOCK_BYTES = 64 << 10 };

typedef struct {
    void *base;         /* from libc, or the arena */
    size_t arena_bytes; /* the block's size if it is in an arena, and otherwise 0 */
} block_header;

/* Weights that are smaller than a huge page share some, which lets a small model decode about a fifth faster. Space in
 * an arena is not reused: a freed block's pages go back to the kernel, and the last reference frees the arena. */
typedef struct affine_weight_arena {
    atomic_size_t reference_count; /* its blocks, and the device that still allocates from it */
    size_t used_bytes;
} weight_arena;

affine_status affine_cpu_allocate(affine_device_state *device, size_t bytes, bool zeroed, void **memory)
{
    if (device->allocator.allocate) {
        AFFINE_TRY(affine_call_allocator(device, bytes, NULL, memory));
        if (zeroed)
            memset(*memory, 0, bytes);
        return AFFINE_OK;
    }
    /* calloc maps large blocks as demand-zero pages, which are free until touched, but takes no alignment argument. */
    const bool lazy = zeroed && bytes >= LAZY_BYTES;
    const size_t alignment = bytes >= HUGE_PAGE ? HUGE_PAGE : AFFINE_MAX_ALIGNMENT;
    size_t padded;
    void *base = NULL;
    if (!__builtin_add_overflow(bytes, alignment, &padded)) {
        if (lazy)
            base = calloc(1, padded);
        else if (posix_memalign(&base, AFFINE_MAX_ALIGNMENT, padded) != 0)
            base = NULL;
    }
    if (!base)
        return AFFINE_FAIL(AFFINE_ERROR_MEMORY, "out of host memory for %zu bytes", bytes);

    char *block = (char *)base + (alignment - (uintptr_t)base % alignment);
    ((block_header *)block)[-1] = (block_header){base, 0};
    if (zeroed && !lazy)
        memset(block, 0, bytes);
    /* Weight rows are pages apart, so huge pages reduce TLB misses. The call is advisory and may fail. */
    if (bytes >= HUGE_PAGE)
        (void)madvise(block, bytes / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
    *memory = block;
    return AFFINE_OK;
}

static void release_arena(weight_arena *arena)
{
    if (arena && atomic_fetch_sub(&arena->reference_count, 1) == 1)
        free(((const block_header *)arena)[-1].base);
}

void affine_cpu_close_arena(affine_device_state *device)
{
    release_arena(((affine_cpu_device *)device)->arena);
}

affine_status affine_cpu_allocate_weight(affine_device_state *device, size_t bytes, void **memory)
{
    if (device->allocator.allocate || bytes < MIN_ARENA_BLOCK_BYTES || bytes >= HUGE_PAGE)
        return affine_cpu_allocate(device, bytes, false, memory);
    weight_arena **arena = &((affine_cpu_device *)device)->arena;
    const size_t padded_bytes = (size_t)affine_round_up((int64_t)(bytes + sizeof(block_header)), AFFINE_MAX_ALIGNMENT);
    if (!*arena || (*arena)->used_bytes + padded_bytes > ARENA_BYTES) {
        void *created;
        AFFINE_TRY(affine_cpu_allocate(device, ARENA_BYTES, false, &created));
        release_arena(*arena);
        *arena = created;
        **arena = (weight_arena){1, AFFINE_MAX_ALIGNMENT};
    }
    *memory = (char *)*arena + (*arena)->used_bytes;
    ((block_header *)*memory)[-1] = (block_header){*arena, bytes};
    (*arena)->used_bytes += padded_bytes;
    atomic_fetch_add(&(*arena)->reference_count, 1);
    return AFFINE_OK;
}

void affine_cpu_release(void *memory)
{
    const block_header header = ((const block_header *)memory)[-1];
    if (header.arena_bytes == 0) {
        free(header.base);
        return;
    }
    const size_t page_bytes = (size_t)sysconf(_SC_PAGESIZE), skipped_bytes = -(uintptr_t)memory % page_bytes;
    (void)madvise((char *)memory + skipped_bytes, (header.arena_bytes - skipped_bytes) / page_bytes * page_bytes,
                  MADV_DONTNEED);
    release_arena(header.base);
}
