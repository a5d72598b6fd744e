#include "checkpoint/column_map.h"

#include "checkpoint/read_bytes.h"

static affine_status read_group_indices(const affine_stored_weight *weight, int64_t *indices)
{
    AFFINE_TRY(affine_read_integers(weight->group_indices, weight->columns, indices));
    for (int64_t i = 0; i < weight->columns; i++)
        if (indices[i] < 0 || indices[i] >= affine_min(weight->group_count, INT32_MAX))
            return AFFINE_FAIL(AFFINE_ERROR_FILE,
                               "%s has %" PRId64 " at index %" PRId64 ", but the scales have %" PRId64 " groups",
                               AFFINE_QUOTED_KEY(weight->group_indices), indices[i], i, weight->group_count);
    return AFFINE_OK;
}

/* A stable counting sort. `starts` has a zero for each group, and one more. */
static void sort_columns(const int64_t *indices, int64_t group_count, int64_t *starts, affine_column_map *map)
{
    for (int64_t column = 0; column < map->columns; column++)
        starts[indices[column] + 1]++;
    for (int64_t group = 1; group < group_count; group++) {
        starts[group] += starts[group - 1];
        if (starts[group] < map->columns) /* The last group may be short. */
            map->group_size = affine_gcd(map->group_size, starts[group]);
    }
    bool is_sorted = true;
    for (int64_t column = 0; column < map->columns; column++) {
        const int64_t position = starts[indices[column]]++;
        map->order[position] = (int32_t)column;
        map->groups[position] = (int32_t)indices[column];
        is_sorted &= position == column;
    }
    if (is_sorted) {
        free(map->order);
        map->order = NULL;
    }
}

affine_status affine_column_map_create(const affine_stored_weight *weight, int64_t first_column, int64_t columns,
                                       affine_column_map *map)
{
    *map = (affine_column_map){.first_column = first_column, .columns = columns};
    if (!weight->group_indices) {
        const int64_t group_size = weight->quantization.group_size;
        const int64_t first_group_size = group_size - first_column % group_size;
        /* Super scales fix the group size. */
        const bool is_one_group = first_group_size >= columns && weight->quantization.scale_type != AFFINE_SCALE_I8;
        map->group_size = is_one_group ? 0 : affine_gcd(first_group_size, group_size);
        return AFFINE_OK;
    }
    int64_t *indices = calloc((size_t)(weight->columns + weight->group_count + 1), sizeof *indices);
    map->order = malloc((size_t)columns * sizeof *map->order);
    map->groups = malloc((size_t)columns * sizeof *map->groups);
    const affine_status status = indices && map->order && map->groups
                                     ? read_group_indices(weight, indices)
                                     : AFFINE_FAIL(AFFINE_ERROR_MEMORY, "out of host memory for a column order");
    if (status == AFFINE_OK)
        sort_columns(indices + first_column, weight->group_count, indices + weight->columns, map);
    free(indices);
    return status;
}

void affine_column_map_clear(affine_column_map *map)
{
    free(map->order);
    free(map->groups);
}

bool affine_have_same_order(const affine_column_map *first, const affine_column_map *second)
{
    if (!first->order || !second->order)
        return first->order == second->order;
    return memcmp(first->order, second->order, (size_t)first->columns * sizeof *first->order) == 0;
}
