/* A dynamic array. It grows as entries are parsed, so no allocation depends on a count that the file declares. */
#ifndef AFFINE_CHECKPOINT_LIST_H
#define AFFINE_CHECKPOINT_LIST_H

#include "core/base.h"

#include <stdlib.h>
#include <string.h>

/* A zero-initialized list is empty. The owner frees `items`. */
typedef struct {
    void *items;
    size_t count, capacity;
} affine_list;

/* Leaves `items` non-NULL even when `count` is 0. */
static inline affine_status affine_list_append(affine_list *list, const void *items, size_t count, size_t item_size)
{
    if (!list->items || list->count + count > list->capacity) {
        const size_t capacity = 2 * (list->count + count) + 1;
        void *new_items = realloc(list->items, capacity * item_size);
        if (!new_items)
            return AFFINE_FAIL(AFFINE_ERROR_MEMORY, "out of host memory for a list of tensors");
        *list = (affine_list){new_items, list->count, capacity};
    }
    memcpy((char *)list->items + list->count * item_size, items, count * item_size);
    list->count += count;
    return AFFINE_OK;
}

static inline void affine_sort(void *items, size_t count, size_t item_size, int (*compare)(const void *, const void *))
{
    /* Input is nearly always sorted already, which a linear scan detects. */
    for (size_t i = 1; i < count; i++)
        if (compare((char *)items + (i - 1) * item_size, (char *)items + i * item_size) > 0) {
            qsort(items, count, item_size, compare);
            return;
        }
}

#endif
