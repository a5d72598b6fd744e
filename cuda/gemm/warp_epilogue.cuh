/* The per-warp epilogue of the tensor-core kernels. It needs no block-level synchronization.
 *
 * The MMA layout gives each thread pairs of columns. Each fragment is staged through shared memory and read back in
 * steps of 16 rows x 32 columns (16 outputs per thread), so that global accesses coalesce. The steps are a loop that is
 * not unrolled, to keep the code small. */
#pragma once

#include "cuda/gemm/f32/guard.cuh"
#include "cuda/gemm/sector_store.cuh"

namespace affine
{

constexpr int step_columns = AFFINE_FRAGMENT_N / 2, step_values = AFFINE_FRAGMENT_M * step_columns / warp_size;

/* One warp's staging buffer. A half warp writes 32 bytes to each of four rows at once. The padding shifts adjacent
 * buffer rows by 16 bytes, so those four use every other buffer row to avoid bank conflicts. */
struct alignas(16) EpilogueSmem {
    float rows[AFFINE_FRAGMENT_M][AFFINE_FRAGMENT_N + 4];

    __device__ float *row(unsigned index)
    {
        return rows[index / 8 * 8 + index % 4 * 2 + index / 4 % 2];
    }

    /* The shared memory address of this thread's first accumulator of a fragment. */
    __device__ unsigned get_store_address()
    {
        const unsigned lane = get_lane_index();
        return cvta_to_shared(row(lane / 4) + lane % 4 * 2);
    }

    /* Inline PTX: otherwise the compiler merges the stores of different fragments, with a move for every
     * accumulator. */
    static __device__ void write(unsigned first, const AccumulatorFragment &accumulators)
    {
#pragma unroll
        for (int i = 0; i < fragment_elements; i += 2)
            asm volatile(
                "st.shared.v2.f32 [%0], {%1, %2};" ::"r"(unsigned(first + get_fragment_row(0, i) * sizeof *rows +
                                                                  get_fragment_column(0, i) * sizeof(float))),
                "f"(accumulators[i]), "f"(accumulators[i + 1])
                : "memory");
    }
};

/* The `Outputs` of run_epilogue for one thread, iterating along a row of fragments. The thread has one vector of Width
 * outputs in every Width rows. With Width 4, eight lanes cover a row; with Width 1, which needs no alignment, all 32
 * do.
 *
 * There may be no other warp to hide load latency, so the bias and residual are loaded one step ahead. */
template <typename T, int Width>
class WarpEpilogue
{
    using Values = float[step_values];
    static constexpr bool guarded = std::is_same_v<T, float>;
    static constexpr int row_lanes = step_columns / Width, element_bytes = sizeof(T);

    const GemmParams &params;
    const affine_problem &problem = params.problem;
    const unsigned lane = get_lane_index();
    EpilogueSmem &epilogue_smem;
    const bool f32_output = guarded || problem.y.dtype == AFFINE_F32;

    /* The position of this thread's first output in the current step. */
    const float *staged = nullptr;
    uintptr_t bias_address = 0, preactivation_address = 0, residual_address = 0, y_address = 0;
    int rows_left = 0, columns_left = 0;

    uint32_t bias[2][Width] = {}, residual[step_values] = {};
    unsigned flagged = 0;
    SectorStore<T, step_values> sectors;

    /* An f32 row covers four sectors per step, so one partial sector costs less. */
    __device__ bool uses_sector_store() const
    {
        return Width == 1 && !f32_output;
    }

    /* Calls `visit` with a value of y's type. */
    template <typename Visit>
    __device__ void dispatch_output_dtype(Visit visit) const
    {
        if (f32_output)
            visit(float());
        else
            visit(T());
    }

    /* Calls visit(first value index, address, in_bounds) for each vector. */
    template <typename Element, typename Visit>
    __device__ void for_each_vector(uintptr_t address, const affine_layout &layout, int columns, Visit visit) const
    {
        const int rows = columns > 0 ? rows_left : 0;
#pragma unroll
        for (int i = 0; i < step_values; i += Width, address += Width * sizeof(Element) * layout.row_stride)
            visit(i, address, i < rows);
    }

    template <typename Element>
    __device__ void write(uintptr_t first, const affine_layout &layout, const Values &values) const
    {
        for_each_vector<Element>(first, layout, columns_left, [&](int i, uintptr_t address, bool in_bounds) {
            store_rounded<Element, Width>(address, values + i, in_bounds);
        });
    }

    /* These two load at `column_offset` from the current column. */
    __device__ void load_bias(int half, int column_offset)
    {
        load_predicated<Width * element_bytes>(bias[half],
                                               bias_address + (half * problem.n + column_offset) * element_bytes,
                                               columns_left > column_offset);
    }

    template <typename Element>
    __device__ void load_residual(int column_offset)
    {
        for_each_vector<Element>(residual_address + column_offset * sizeof(Element), problem.residual,
                                 columns_left - column_offset, [&](int i, uintptr_t address, bool in_bounds) {
                                     load_predicated<Width * sizeof(Element)>(residual + i, address, in_bounds);
                                 });
    }

  public:
    __device__ WarpEpilogue(const GemmParams &gemm_params, EpilogueSmem &smem)
        : params(gemm_params), epilogue_smem(smem)
    {
    }

    /* Seeks to the first of a row of `fragments_n` fragments. */
    __device__ void start_row(TileCoord fragment, int fragments_n)
    {
        const int fragment_columns = affine_get_fragment_columns(&problem), row = fragment.row + int(lane / row_lanes);
        const int column = fragment.fragment_n * fragment_columns + int(lane % row_lanes * Width);
        const auto get_address = [&](const void *data, const affine_layout &layout, int row_index, int bytes) {
            return reinterpret_cast<uintptr_t>(data) +
                   affine_get_offset(&layout, fragment.group, row_index, column) * bytes;
        };
        const int output_bytes = f32_output ? sizeof(float) : element_bytes;
        rows_left = fragment.end_row - row;
        columns_left = min(int(problem.n), (fragment.fragment_n + fragments_n) * fragment_columns) - column;
        if (affine_has_operand(&problem.bias)) {
            bias_address = get_address(params.operands.bias, problem.bias, 0, element_bytes);
            load_bias(0, 0);
            if (problem.gated)
                load_bias(1, 0);
        }
        if (affine_has_operand(&problem.residual)) {
            residual_address = get_address(params.operands.residual, problem.residual, row, output_bytes);
            dispatch_output_dtype([&](auto type) { load_residual<decltype(type)>(0); });
        }
        if (affine_has_operand(&problem.preactivation))
            preactivation_address =
                get_address(params.operands.preactivation, problem.preactivation, row, element_bytes);
        y_address = get_address(params.operands.y, problem.y, row, output_bytes);
        if (uses_sector_store())
            sectors.start(y_address, problem.y.row_stride);
    }

    __device__ void end_row()
    {
        if (uses_sector_store())
            sectors.write(y_address, problem.y.row_stride, {}, 0);
    }

    /* Runs the epilogue on the staged fragment, and advances to the next one in its row. */
    __device__ void process_fragment()
    {
        staged = epilogue_smem.row(lane / row_lanes) + lane % row_lanes * Width;
#pragma unroll 1
        for (int remaining = affine_get_fragment_columns(&problem); remaining > 0; remaining -= step_columns) {
            flagged = 0;
            run_epilogue<float, step_values>(params, *this);
            staged += step_columns;
            columns_left -= step_columns;
        }
    }

    __device__ void read_accumulators(int half, Values &values)
    {
#pragma unroll
        for (int i = 0; i < step_values; i += Width)
            reinterpret_cast<AlignedArray<float, Width> &>(values[i]) =
                reinterpret_cast<const AlignedArray<float, Width> &>(
                    staged[epilogue_smem.row(i) - epilogue_smem.row(0) + half * step_columns]);
        if (guarded && params.operands.residual == params.operands.y)
#pragma unroll
            for (int i = 0; i < step_values; i++)
                flagged |= isnan(values[i]) ? 1U << i : 0;
    }

    __device__ void add_bias(int half, Values &values)
    {
#pragma unroll
        for (int i = 0; i < step_values; i++)
            values[i] += upconvert<T>(bias[half], i % Width);
        load_bias(half, step_columns);
    }

    __device__ void store_preactivation(int half, const Values &values) const
    {
        write<T>(preactivation_address + half * problem.n * element_bytes, problem.preactivation, values);
    }

    __device__ void add_residual(Values &values)
    {
        if (flagged) /* y aliases the residual, which the recompute kernel needs: adding -0 preserves it. */
#pragma unroll
            for (int i = 0; i < step_values; i++)
                values[i] = flagged >> i & 1 ? -0.0F : values[i];
        dispatch_output_dtype([&](auto type) {
#pragma unroll
            for (int i = 0; i < step_values; i++)
                values[i] += upconvert<decltype(type)>(residual + i / Width * Width, i % Width);
            load_residual<decltype(type)>(step_columns);
            residual_address += step_columns * sizeof type;
        });
    }

    __device__ void store(const Values &values)
    {
        dispatch_output_dtype([&](auto type) {
            if (Width == 1 && sizeof type == 2)
                sectors.write(y_address, problem.y.row_stride, values, columns_left > 0 ? rows_left : 0);
            else
                write<decltype(type)>(y_address, problem.y, values);
            y_address += step_columns * sizeof type;
        });
        bias_address += step_columns * element_bytes;
        preactivation_address += step_columns * element_bytes;
    }
};

/* Prefetches the warp tile's residual to L2. Call it before the main loop. */
template <typename WarpAccumulators>
__device__ __forceinline__ void prefetch_residual(const GemmParams &params, TileCoord warp_tile)
{
    const affine_problem &problem = params.problem;
    if (!affine_has_operand(&problem.residual))
        return;
    const int fragment_columns = affine_get_fragment_columns(&problem);
#pragma unroll 1
    for (int index = 0; index < WarpAccumulators::count_m * WarpAccumulators::count_n; index++) {
        const TileCoord fragment = WarpAccumulators::get_fragment_coord(warp_tile, index / WarpAccumulators::count_n,
                                                                        index % WarpAccumulators::count_n);
        const int row = fragment.row + int(get_lane_index() / 2),
                  column = fragment.fragment_n * fragment_columns + int(get_lane_index() % 2) * fragment_columns / 2;
        if (row < fragment.end_row && column < int(problem.n))
            prefetch_l2(affine_get_element_address(params.operands.residual, problem.y.dtype,
                                                   affine_get_offset(&problem.residual, fragment.group, row, column)));
    }
}

/* Multiplies a staged fragment by operands.feature_scales. In shared memory, this takes few registers. */
__device__ __forceinline__ void apply_feature_scales(const GemmParams &params, TileCoord fragment,
                                                     EpilogueSmem &epilogue_smem)
{
    const float *scales = params.operands.feature_scales + fragment.group * affine_get_weight_rows(&params.problem);
#pragma unroll 1
    for (int column = int(get_lane_index()); column < AFFINE_FRAGMENT_N; column += warp_size) {
        const int feature =
            affine_get_fragment_weight_row(&params.problem, fragment.fragment_n * AFFINE_FRAGMENT_N + column);
        const float scale = feature >= 0 ? scales[feature] : 0;
#pragma unroll 4
        for (auto &row : epilogue_smem.rows)
            row[column] *= scale;
    }
    __syncwarp();
}

template <typename T, int Width, typename WarpAccumulators>
__device__ __forceinline__ void process_fragments(const GemmParams &params, TileCoord warp_tile,
                                                  EpilogueSmem &epilogue_smem, const WarpAccumulators &accumulators)
{
    constexpr unsigned fragments = WarpAccumulators::count_m * WarpAccumulators::count_n;
    const unsigned first = epilogue_smem.get_store_address();
    EpilogueSmem::write(first, accumulators.fragments[0][0]); /* Before the loop, to free its registers. */
    WarpEpilogue<T, Width> epilogue(params, epilogue_smem);
    /* A bit mask selects the next fragment: the compiler would turn an equality test into dynamic indexing, and move
     * the accumulators to local memory. */
#pragma unroll 1
    for (unsigned index = 0, next_bit = 2; index < fragments; index++, next_bit *= 2) {
        const TileCoord fragment = WarpAccumulators::get_fragment_coord(warp_tile, index / WarpAccumulators::count_n,
                                                                        index % WarpAccumulators::count_n);
        if (index % WarpAccumulators::count_n == 0)
            epilogue.start_row(fragment, WarpAccumulators::count_n);
        __syncwarp();
        if (std::is_same_v<T, f16> && params.operands.feature_scales) /* Only f16 weights need them. */
            apply_feature_scales(params, fragment, epilogue_smem);
        if (is_in_bounds(params, fragment))
            epilogue.process_fragment();
        if (index % WarpAccumulators::count_n == WarpAccumulators::count_n - 1)
            epilogue.end_row();
        __syncwarp();
#pragma unroll
        for (unsigned next = 1; next < fragments; next++)
            if (next_bit & 1 << next)
                EpilogueSmem::write(
                    first, accumulators.fragments[next / WarpAccumulators::count_n][next % WarpAccumulators::count_n]);
    }
}

/* T is x's dtype. */
template <typename T, typename WarpAccumulators>
__device__ __forceinline__ void run_warp_epilogue(const GemmParams &params, TileCoord warp_tile,
                                                  EpilogueSmem &epilogue_smem, WarpAccumulators &accumulators)
{
    if constexpr (std::is_same_v<T, float>)
        unscale(params, warp_tile, accumulators);
    const int n = int(params.problem.n),
              end = (warp_tile.fragment_n + WarpAccumulators::count_n) * affine_get_fragment_columns(&params.problem);
    if (params.gemm.aligned && (n % 4 == 0 || end <= n))
        process_fragments<T, 4>(params, warp_tile, epilogue_smem, accumulators);
    else
        process_fragments<T, 1>(params, warp_tile, epilogue_smem, accumulators);
}

} // namespace affine
