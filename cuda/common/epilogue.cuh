/* The GEMM epilogue: scale, bias, preactivation store, activation, gate, residual, and one rounding to the output
 * dtype.
 *
 * The steps are selected at run time by grid-uniform branches, so they add no template instantiations. The code is
 * about 100 instructions per vector element: call it from a loop that is not unrolled. */
#pragma once

#include "core/problem.h"
#include "cuda/common/activation.cuh"
#include "cuda/common/vector_access.cuh"

namespace affine
{

/* The common prefix of every GEMM kernel's parameter struct. */
struct KernelArgs {
    affine_problem problem;
    affine_operands operands;
};

/* A product that is never fused with a later addition, so that every kernel's epilogue gives the same bits. */
template <typename S>
__device__ __forceinline__ S multiply_rounded(S a, S b)
{
    if constexpr (sizeof(S) == 8)
        return __dmul_rn(a, b);
    else
        return __fmul_rn(a, b);
}

/* Runs the epilogue for N outputs. `outputs` does the addressing, loads and stores. Half 1 is the gate's up
 * projection. */
template <typename S, int N, typename Outputs>
__device__ __forceinline__ void run_epilogue(const KernelArgs &args, Outputs &outputs)
{
    const affine_problem &problem = args.problem;
    const auto preactivate = [&](int half, S(&values)[N]) {
        outputs.read_accumulators(half, values);
        if (problem.is_scaled)
#pragma unroll
            for (int i = 0; i < N; i++)
                values[i] = multiply_rounded(values[i], S(args.operands.scale));
        if (affine_has_operand(&problem.bias))
            outputs.add_bias(half, values);
        if (affine_has_operand(&problem.preactivation))
            outputs.store_preactivation(half, values);
    };
    S values[N];
    preactivate(0, values);
    activate(problem.activation, values);
    if (problem.gated) {
        S up[N];
        preactivate(1, up);
#pragma unroll
        for (int i = 0; i < N; i++)
            values[i] = multiply_rounded(values[i], up[i]);
    }
    if (affine_has_operand(&problem.residual))
        outputs.add_residual(values);
    outputs.store(values);
}

template <typename S, int N>
__device__ __forceinline__ void add_to(S (&values)[N], const S (&addends)[N])
{
#pragma unroll
    for (int i = 0; i < N; i++)
        values[i] += addends[i];
}

/* Returns the feature of the bias and the preactivation that belongs to `half` of output `column`. */
__device__ __forceinline__ int64_t get_feature(const affine_problem &problem, int64_t column, int half)
{
    return problem.gated ? affine_get_gated_feature(&problem, column, half) : column;
}

__device__ __forceinline__ int64_t get_bias_offset(const affine_problem &problem, int64_t group, int64_t row,
                                                   int64_t feature)
{
    return affine_get_offset(&problem.bias, group, problem.has_matrix_bias ? row : 0, feature);
}

/* `count` consecutive outputs of one row, with the accumulators in registers. Handles every gate layout, a matrix bias,
 * and for each operand any dtype that accumulates in S. */
template <typename S, int N>
struct RowOutputs {
    using Values = S[N];

    const KernelArgs &args;
    int64_t group, row, column;
    int count;
    const Values &accumulators, &up;

    __device__ int get_feature_stride() const
    {
        return N > 1 && args.problem.gate_layout == AFFINE_GATE_INTERLEAVED ? 2 : 1;
    }

    __device__ void read_accumulators(int half, Values &values) const
    {
#pragma unroll
        for (int i = 0; i < N; i++)
            values[i] = half ? up[i] : accumulators[i];
    }

    __device__ void add_bias(int half, Values &values) const
    {
        Values bias;
        load_elements(args.operands.bias, args.problem.bias.dtype,
                      get_bias_offset(args.problem, group, row, get_feature(args.problem, column, half)), count, bias,
                      get_feature_stride());
        add_to(values, bias);
    }

    __device__ void store_preactivation(int half, const Values &values) const
    {
        const affine_layout &layout = args.problem.preactivation;
        store_elements(args.operands.preactivation, layout.dtype,
                       affine_get_offset(&layout, group, row, get_feature(args.problem, column, half)), count, values,
                       get_feature_stride());
    }

    __device__ void add_residual(Values &values) const
    {
        const affine_layout &layout = args.problem.residual;
        Values residual;
        load_elements(args.operands.residual, layout.dtype, affine_get_offset(&layout, group, row, column), count,
                      residual);
        add_to(values, residual);
    }

    __device__ void store(const Values &values) const
    {
        const affine_layout &layout = args.problem.y;
        store_elements(args.operands.y, layout.dtype, affine_get_offset(&layout, group, row, column), count, values);
    }
};

/* Applies the epilogue to the N outputs of `row` from `column`, skipping those out of bounds. T is x's dtype, or its
 * accumulator type. `up` holds the up projection's accumulators, and is read only if the problem is gated. */
template <typename T, int N>
__device__ __forceinline__ void apply_epilogue(const KernelArgs &args, int64_t group, int64_t row, int64_t column,
                                               Accumulator<T> (&accumulators)[N], Accumulator<T> (&up)[N])
{
    const affine_problem &problem = args.problem;
    if (row >= problem.m || column >= problem.n)
        return;
    RowOutputs<Accumulator<T>, N> outputs = {args,         group, row, column, int(affine_min(N, problem.n - column)),
                                             accumulators, up};
    run_epilogue<Accumulator<T>, N>(args, outputs);
}

template <typename T>
__device__ __forceinline__ void apply_epilogue_scalar(const KernelArgs &args, int64_t group, int64_t row,
                                                      int64_t column, Accumulator<T> sum, Accumulator<T> up)
{
    Accumulator<T> accumulators[] = {sum}, ups[] = {up};
    apply_epilogue<T>(args, group, row, column, accumulators, ups);
}

/* One element of any dtype that accumulates in S. It keeps its stored bits, because a conversion would wait for the
 * load. */
template <typename S>
class PendingElement
{
    S bits = 0;

  public:
    __device__ void load(const void *data, affine_dtype dtype, int64_t offset)
    {
        if (sizeof(S) == 4 && dtype != AFFINE_F32)
            bits = __uint_as_float(static_cast<const uint16_t *>(data)[offset]);
        else
            bits = static_cast<const S *>(data)[offset];
    }

    __device__ S convert(affine_dtype dtype) const
    {
        if constexpr (sizeof(S) == 8)
            return bits;
        else
            return dtype == AFFINE_F16 ? __half2float(__ushort_as_half(uint16_t(__float_as_uint(bits))))
                                       : __uint_as_float(__float_as_uint(bits) << (dtype == AFFINE_BF16 ? 16 : 0));
    }
};

/* One output whose bias and residual are already in registers. */
template <typename S>
struct PreloadedOutput : RowOutputs<S, 1> {
    const PendingElement<S> &bias, &up_bias, &residual;

    __device__ void add_bias(int half, S (&values)[1]) const
    {
        values[0] += (half ? up_bias : bias).convert(this->args.problem.bias.dtype);
    }

    __device__ void add_residual(S (&values)[1]) const
    {
        values[0] += residual.convert(this->args.problem.residual.dtype);
    }
};

/* In a ragged problem, `row` counts from the first row of the first group. */
struct OutputCoord {
    unsigned group, row, column;
};

/* The bias and the residual of one output, loaded early so that their latency overlaps the main loop. T is as for
 * apply_epilogue. */
template <typename T>
class EpilogueInputs
{
    using S = Accumulator<T>;

    PendingElement<S> bias, up_bias, residual;

  public:
    /* Both methods skip a column that is out of bounds. */
    __device__ void load(const KernelArgs &args, OutputCoord coord)
    {
        const affine_problem &problem = args.problem;
        if (coord.column >= problem.n)
            return;
        if (affine_has_operand(&problem.bias)) {
            const int64_t offset = get_bias_offset(problem, coord.group, coord.row, 0);
            bias.load(args.operands.bias, problem.bias.dtype, offset + get_feature(problem, coord.column, 0));
            if (problem.gated)
                up_bias.load(args.operands.bias, problem.bias.dtype, offset + get_feature(problem, coord.column, 1));
        }
        if (affine_has_operand(&problem.residual))
            residual.load(args.operands.residual, problem.residual.dtype,
                          affine_get_offset(&problem.residual, coord.group, coord.row, coord.column));
    }

    __device__ void apply(const KernelArgs &args, OutputCoord coord, S sum, S up) const
    {
        const S accumulators[] = {sum}, ups[] = {up};
        PreloadedOutput<S> output = {
            {args, coord.group, coord.row, coord.column, 1, accumulators, ups}, bias, up_bias, residual};
        if (coord.column < args.problem.n)
            run_epilogue<S, 1>(args, output);
    }
};

} // namespace affine
