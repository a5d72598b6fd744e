#include "cpu/cpu.h"
#include "cpu/grid.h"
#include "cpu/kernel_table.h"
#include "cpu/operations.h"
#include "cpu/parallel.h"

#include <string.h>

typedef struct {
    const affine_elementwise_kernels *kernels;
    affine_matrix destination, source;
    bool transpose;
    affine_grid grid;
    _Atomic bool has_nonfinite;
} convert_args;

static bool convert_region(const convert_args *args, affine_region region)
{
    const affine_matrix destination = affine_get_region_view(args->destination, region);
    if (args->transpose)
        return args->kernels->transpose(
            destination, affine_get_submatrix(args->source, region.column, region.row, region.columns, region.rows));
    const affine_matrix source = affine_get_region_view(args->source, region);
    if (destination.dtype != source.dtype)
        return args->kernels->convert(destination, source);
    for (int64_t i = 0; i < destination.rows; i++)
        memcpy(affine_get_element_address(destination.data, destination.dtype, i * destination.row_stride),
               affine_get_element_address(source.data, destination.dtype, i * source.row_stride),
               (size_t)affine_get_size_bytes(destination.dtype, destination.columns));
    return false;
}

static void run_convert_task(void *argument, int64_t index, int thread)
{
    (void)thread;
    convert_args *args = argument;
    if (convert_region(args, affine_get_grid_region(&args->grid, index)))
        args->has_nonfinite = true;
}

bool affine_cpu_convert(affine_matrix destination, affine_matrix source, bool transpose,
                        const affine_executor *executor)
{
    if (affine_is_empty(destination))
        return false;
    if (!transpose)
        affine_flatten_contiguous((affine_matrix *[]){&destination, &source}, 2);
    const int64_t tile_size = 8 * (int64_t)AFFINE_TRANSPOSE_TILE;
    convert_args args = {
        .kernels = affine_get_elementwise_kernels(affine_select_isa(NULL),
                                                  destination.dtype == source.dtype ? destination.dtype : AFFINE_F32),
        .destination = destination,
        .source = source,
        .transpose = transpose,
        .grid = transpose ? affine_make_grid(destination.rows, destination.columns, tile_size, tile_size)
                          : affine_make_row_grid(destination.rows, destination.columns, tile_size * tile_size),
    };
    const int worker_count =
        affine_select_thread_count((double)destination.rows * (double)destination.columns / 8, executor->thread_count);
    affine_parallel_for_workers(executor, worker_count, args.grid.count, run_convert_task, &args);
    return args.has_nonfinite;
}

affine_status affine_cpu_convert_batch(affine_device_state *device, const affine_batch *destination,
                                       const affine_batch *source)
{
    for (int64_t index = 0; index < source->count; index++)
        affine_cpu_convert(affine_get_batch_matrix(destination, index), affine_get_batch_matrix(source, index), false,
                           &device->executor);
    return AFFINE_OK;
}
