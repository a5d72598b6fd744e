/* Runs one kernel on one problem, and compares every output with the reference implementation.
 *
 * Each operand has its own buffer, in which all other bytes, including row padding, encode NaN. An out-of-bounds read
 * therefore corrupts the result. After the run, every byte outside the outputs must be unchanged. */
#ifndef AFFINE_TESTS_SUPPORT_GEMM_CASE_H
#define AFFINE_TESTS_SUPPORT_GEMM_CASE_H

#include "support/test.h"

/* Transposes nothing, w, or x and w. TEST_GRAD_X may have any epilogue. */
typedef enum { TEST_FORWARD, TEST_GRAD_X, TEST_GRAD_WEIGHT } test_transpose_mode;

typedef struct test_gemm_case {
    int64_t m, n, k, groups; /* groups = 0 means 1 */
    affine_dtype dtype;
    test_transpose_mode transpose_mode;
    affine_activation activation;
    bool f32_output, bias, gated, residual, in_place, preactivation, allow_tf32;
    bool frozen; /* ignored if an operand is transposed, as only the forward pass uses frozen weights */
    bool norm, matrix_bias, shared_x, batch_invariant, quantize_activations, interleaved_k;
    double scale; /* 0 is none */
    affine_gate_layout gate_layout;
    /* If `format` is set, w is random and frozen. A group_size of 0 makes each row one group. */
    affine_quantization quantization;
    void (*modify_weight)(const affine_quantized_matrix *matrix); /* optional: edits the first group's random w */
    bool mixed_dtypes; /* every operand but x and a quantized w takes its dtype from `dtypes` */
    affine_dtype dtypes[AFFINE_OPERAND_COUNT];
    bool ragged;                  /* m counts the rows of all groups */
    const int32_t *group_offsets; /* optional; by default they are random, and a third of the groups are empty */
    int64_t padding[AFFINE_OPERAND_COUNT];  /* elements between the end of a row and the next */
    int misalignment[AFFINE_OPERAND_COUNT]; /* elements by which the operand is offset from an aligned address */
    /* Small integers accumulate exactly in any order, so one wrong product is detected for any K. With a quantized
     * w, the inputs are exact in the types that a plan rounds them to, so its input_rounding does not apply. */
    bool integer_inputs;
    uint64_t seed;
    affine_sizes block_sizes; /* optional: runs the problem in blocks of these sizes */
    /* Optional: returns an input element, replacing the random value. In every transpose mode, `row` indexes M for x
     * and N for w, and `k_index` indexes K. */
    double (*get_value)(const struct test_gemm_case *gemm, affine_operand operand, int64_t row, int64_t k_index);
} test_gemm_case;

/* Returns the problem for `gemm` without allocating its buffers. */
affine_problem test_make_problem(const test_gemm_case *gemm);

/* Fails the test if an output is wrong or a second run is not bitwise identical. Returns false if `kernel` does not
 * support the problem or has no such `variant`. */
bool test_run_gemm_case(affine_context *context, const affine_kernel *kernel, int variant, const test_gemm_case *gemm);

/* Like test_run_gemm_case, but returns the dense outputs, which the caller frees, or NULL instead of false. A row that
 * no group owns is 0. */
double *test_compute_gemm_outputs(affine_context *context, const affine_kernel *kernel, int variant,
                                  const test_gemm_case *gemm);

#endif
