/* oneDNN as a contender: its inner product or its matmul, with the weights reordered beforehand into the layout that it
 * asks for, and the activation and residual fused. */
#include "worker/worker.h"

#include <dnnl.h>
#include <dnnl_debug.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define DNNL(call)                                                                                                     \
    do {                                                                                                               \
        const dnnl_status_t dnnl_status = (call);                                                                      \
        if (dnnl_status != dnnl_success)                                                                               \
            return AFFINE_FAIL(AFFINE_ERROR_DEVICE, "%s: %s", #call, dnnl_status2str(dnnl_status));                    \
    } while (0)

enum { INNER_PRODUCT, MATMUL, ALGORITHM_COUNT };
enum { WEIGHT, X, Y, BIAS, RESIDUAL, OPERAND_COUNT };

static dnnl_engine_t engine;
static dnnl_stream_t stream;

static struct algorithm {
    dnnl_memory_desc_t plain[OPERAND_COUNT], any_weight;
    dnnl_post_ops_t epilogue;
    dnnl_primitive_attr_t attributes;
    dnnl_primitive_desc_t description, reorder_description;
    dnnl_primitive_t primitive, reorder;
    dnnl_memory_t plain_weight;
    struct call {
        dnnl_exec_arg_t arguments[OPERAND_COUNT];
        int count;
    } * calls; /* one for each copy */
    int64_t call_count;
    char name[96];
} algorithms[ALGORITHM_COUNT];

/* Its threads are OpenMP's, which OMP_NUM_THREADS has set. */
static affine_status open_library(bench_worker *worker)
{
    const dnnl_version_t *version = dnnl_version();
    snprintf(worker->version, sizeof worker->version, "oneDNN %d.%d.%d, %s", version->major, version->minor,
             version->patch, dnnl_cpu_isa2str(dnnl_get_effective_cpu_isa()));
    DNNL(dnnl_engine_create(&engine, dnnl_cpu, 0));
    DNNL(dnnl_stream_create(&stream, engine, dnnl_stream_default_flags));
    return AFFINE_OK;
}

static affine_status describe_operands(const bench_case *spec, bool matmul, struct algorithm *algorithm)
{
    static const dnnl_data_type_t types[] = {
        [AFFINE_F32] = dnnl_f32, [AFFINE_F16] = dnnl_f16, [AFFINE_BF16] = dnnl_bf16};
    const dnnl_data_type_t type = types[spec->dtype];
    const int64_t m = spec->rows, k = spec->widths[0], n = spec->widths[1];
    const dnnl_dims_t weight = {matmul ? k : n, matmul ? n : k};
    DNNL(dnnl_memory_desc_create_with_tag(&algorithm->any_weight, 2, weight, type, dnnl_format_tag_any));
    DNNL(dnnl_memory_desc_create_with_tag(&algorithm->plain[WEIGHT], 2, weight, type, matmul ? dnnl_ba : dnnl_ab));
    DNNL(dnnl_memory_desc_create_with_tag(&algorithm->plain[X], 2, (dnnl_dims_t){m, k}, type, dnnl_ab));
    DNNL(dnnl_memory_desc_create_with_tag(&algorithm->plain[Y], 2, (dnnl_dims_t){m, n}, type, dnnl_ab));
    if (spec->bias)
        DNNL(dnnl_memory_desc_create_with_tag(&algorithm->plain[BIAS], 1 + matmul, (dnnl_dims_t){matmul ? 1 : n, n},
                                              type, matmul ? dnnl_ab : dnnl_a));
    if (spec->residual)
        DNNL(dnnl_memory_desc_clone(&algorithm->plain[RESIDUAL], algorithm->plain[Y]));
    return AFFINE_OK;
}

static affine_status describe_epilogue(const bench_case *spec, struct algorithm *algorithm)
{
    static const dnnl_alg_kind_t activations[] = {
        [AFFINE_ACTIVATION_RELU] = dnnl_eltwise_relu,           [AFFINE_ACTIVATION_SIGMOID] = dnnl_eltwise_logistic,
        [AFFINE_ACTIVATION_TANH] = dnnl_eltwise_tanh,           [AFFINE_ACTIVATION_GELU] = dnnl_eltwise_gelu_erf,
        [AFFINE_ACTIVATION_GELU_TANH] = dnnl_eltwise_gelu_tanh, [AFFINE_ACTIVATION_SILU] = dnnl_eltwise_swish};
    DNNL(dnnl_post_ops_create(&algorithm->epilogue));
    if (spec->activation != AFFINE_ACTIVATION_NONE)
        DNNL(dnnl_post_ops_append_eltwise(algorithm->epilogue, activations[spec->activation],
                                          spec->activation == AFFINE_ACTIVATION_SILU ? 1 : 0, 0));
    if (spec->residual)
        DNNL(dnnl_post_ops_append_binary(algorithm->epilogue, dnnl_binary_add, algorithm->plain[RESIDUAL]));
    DNNL(dnnl_primitive_attr_create(&algorithm->attributes));
    DNNL(dnnl_primitive_attr_set_post_ops(algorithm->attributes, algorithm->epilogue));
    return AFFINE_OK;
}

static affine_status prepare_call(const bench_worker *worker, struct algorithm *algorithm,
                                  const_dnnl_memory_desc_t reordered, int64_t copy)
{
    static const int tensors[OPERAND_COUNT] = {BENCH_WEIGHT, BENCH_X, BENCH_Y, BENCH_BIAS, BENCH_RESIDUAL};
    const int roles[OPERAND_COUNT] = {DNNL_ARG_WEIGHTS, DNNL_ARG_SRC, DNNL_ARG_DST, DNNL_ARG_BIAS,
                                      DNNL_ARG_ATTR_MULTIPLE_POST_OP(dnnl_post_ops_len(algorithm->epilogue) - 1) |
                                          DNNL_ARG_SRC_1};
    struct call *call = &algorithm->calls[copy];
    for (int i = 0; i < OPERAND_COUNT; i++) {
        if (!algorithm->plain[i])
            continue;
        dnnl_exec_arg_t *argument = &call->arguments[call->count++];
        argument->arg = roles[i];
        /* NOLINTNEXTLINE(performance-no-int-to-ptr): DNNL_MEMORY_ALLOCATE is such a cast. */
        void *data = i == WEIGHT ? DNNL_MEMORY_ALLOCATE : bench_get_operand(worker, copy, tensors[i]);
        DNNL(dnnl_memory_create(&argument->memory, i == WEIGHT ? reordered : algorithm->plain[i], engine, data));
    }
    const dnnl_exec_arg_t ends[] = {{DNNL_ARG_FROM, algorithm->plain_weight},
                                    {DNNL_ARG_TO, call->arguments[WEIGHT].memory}};
    DNNL(dnnl_primitive_execute(algorithm->reorder, stream, 2, ends));
    DNNL(dnnl_stream_wait(stream));
    return AFFINE_OK;
}

/* Leaves the algorithm unavailable if oneDNN has only a reference implementation of it. */
static affine_status prepare_algorithm(bench_worker *worker, int index)
{
    struct algorithm *algorithm = &algorithms[index];
    const dnnl_memory_desc_t *plain = algorithm->plain;
    AFFINE_TRY(describe_operands(&worker->spec, index == MATMUL, algorithm));
    AFFINE_TRY(describe_epilogue(&worker->spec, algorithm));
    const dnnl_status_t found =
        index == MATMUL
            ? dnnl_matmul_primitive_desc_create(&algorithm->description, engine, plain[X], algorithm->any_weight,
                                                plain[BIAS], plain[Y], algorithm->attributes)
            : dnnl_inner_product_forward_primitive_desc_create(&algorithm->description, engine, dnnl_forward_inference,
                                                               plain[X], algorithm->any_weight, plain[BIAS], plain[Y],
                                                               algorithm->attributes);
    if (found == dnnl_unimplemented)
        return AFFINE_OK;
    DNNL(found);
    const char *implementation;
    DNNL(dnnl_primitive_desc_query(algorithm->description, dnnl_query_impl_info_str, 0, (void *)&implementation));
    if (strncmp(implementation, "ref", strlen("ref")) == 0)
        return AFFINE_OK;
    const_dnnl_memory_desc_t reordered = dnnl_primitive_desc_query_md(algorithm->description, dnnl_query_weights_md, 0);
    DNNL(dnnl_primitive_create(&algorithm->primitive, algorithm->description));
    DNNL(dnnl_reorder_primitive_desc_create(&algorithm->reorder_description, plain[WEIGHT], engine, reordered, engine,
                                            NULL));
    DNNL(dnnl_primitive_create(&algorithm->reorder, algorithm->reorder_description));
    DNNL(dnnl_memory_create(&algorithm->plain_weight, plain[WEIGHT], engine,
                            bench_get_operand(worker, 0, BENCH_WEIGHT)));
    if (!(algorithm->calls = calloc((size_t)worker->copy_count, sizeof *algorithm->calls)))
        return AFFINE_FAIL(AFFINE_ERROR_MEMORY, "out of host memory for %" PRId64 " calls", worker->copy_count);
    while (algorithm->call_count < worker->copy_count)
        AFFINE_TRY(prepare_call(worker, algorithm, reordered, algorithm->call_count++));
    snprintf(algorithm->name, sizeof algorithm->name, "%s", implementation);
    worker->algorithms[index] = algorithm->name;
    return AFFINE_OK;
}

static affine_status load(bench_worker *worker)
{
    if (worker->spec.kind != BENCH_FORWARD || worker->spec.group_count > 1 || worker->spec.gated ||
        worker->spec.dtype == AFFINE_F64)
        return AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED, "it has only one layer's forward pass, with no gate and no f64");
    for (int i = 0; i < ALGORITHM_COUNT; i++)
        AFFINE_TRY(prepare_algorithm(worker, i));
    if (!worker->algorithms[INNER_PRODUCT] && !worker->algorithms[MATMUL])
        return AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED, "it has no fast %s here", affine_dtype_name(worker->spec.dtype));
    return AFFINE_OK;
}

static affine_status run(const bench_worker *worker, int algorithm, int64_t copy)
{
    (void)worker;
    const struct call *call = &algorithms[algorithm].calls[copy];
    DNNL(dnnl_primitive_execute(algorithms[algorithm].primitive, stream, call->count, call->arguments));
    DNNL(dnnl_stream_wait(stream));
    return AFFINE_OK;
}

static void unload(void)
{
    for (struct algorithm *algorithm = algorithms; algorithm < algorithms + ALGORITHM_COUNT; algorithm++) {
        for (int i = 0; i < OPERAND_COUNT; i++) {
            dnnl_memory_desc_destroy(algorithm->plain[i]);
            for (int64_t copy = 0; copy < algorithm->call_count; copy++)
                dnnl_memory_destroy(algorithm->calls[copy].arguments[i].memory);
        }
        free(algorithm->calls);
        dnnl_memory_destroy(algorithm->plain_weight);
        dnnl_primitive_destroy(algorithm->primitive);
        dnnl_primitive_destroy(algorithm->reorder);
        dnnl_primitive_desc_destroy(algorithm->description);
        dnnl_primitive_desc_destroy(algorithm->reorder_description);
        dnnl_primitive_attr_destroy(algorithm->attributes);
        dnnl_post_ops_destroy(algorithm->epilogue);
        dnnl_memory_desc_destroy(algorithm->any_weight);
        *algorithm = (struct algorithm){0};
    }
}

int main(void)
{
    return bench_serve(&(bench_contender){.open = open_library, .load = load, .run = run, .unload = unload}, NULL);
}
