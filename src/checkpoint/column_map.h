/* Maps a stored weight's columns and groups to those of affine_quantized_matrix, whose groups are consecutive and of
 * one size. The columns are sorted by group, and uneven groups are split at the greatest common divisor of their
 * sizes. */
#ifndef AFFINE_CHECKPOINT_COLUMN_MAP_H
#define AFFINE_CHECKPOINT_COLUMN_MAP_H

#include "checkpoint/formats/format.h"

typedef struct {
    int64_t first_column, columns; /* the range of the file's columns */
    int32_t *order;                /* relative to first_column; NULL if the columns are already sorted */
    int32_t *groups;               /* each sorted column's group in the file; NULL without group_indices */
    int64_t group_size;            /* the largest that splits no group unevenly, or 0 if there is one group */
} affine_column_map;

/* The range is not empty. With super scales it starts at a multiple of AFFINE_SUPER_GROUP_SIZE. Call
 * affine_column_map_clear also on failure. */
affine_status affine_column_map_create(const affine_stored_weight *weight, int64_t first_column, int64_t columns,
                                       affine_column_map *map);
void affine_column_map_clear(affine_column_map *map);

/* Returns the file's group of a sorted column. */
static inline int64_t affine_get_stored_group(const affine_stored_weight *weight, const affine_column_map *map,
                                              int64_t column)
{
    return map->groups ? map->groups[column] : (map->first_column + column) / weight->quantization.group_size;
}

/* Converts a map's group size to that of an affine_quantization. */
static inline int32_t affine_get_group_size(int64_t group_size, int64_t columns)
{
    return (int32_t)(group_size > 0 ? group_size : affine_round_up(columns, AFFINE_BLOCK_COLUMNS));
}

bool affine_have_same_order(const affine_column_map *first, const affine_column_map *second);

#endif
