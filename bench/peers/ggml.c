/* ggml's CPU backend as a contender: a graph of mul_mat and the epilogue's operators, on a thread pool that outlives
 * the call, with the weights as stored or repacked. Its activations are always f32. */
#include "worker/worker.h"

#include <ggml-alloc.h>
#include <ggml-cpu.h>
#include <gguf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { AS_STORED, REPACKED, ALGORITHM_COUNT };
enum { MAX_GRAPH_NODES = 16 };

typedef struct {
    struct ggml_context *weight_context, *context;
    ggml_backend_buffer_t weight_buffer, buffer;
    struct ggml_tensor *y;
    struct ggml_cgraph *graph;
    struct ggml_cplan plan;
} instance;

static ggml_backend_dev_t device;
static struct ggml_threadpool *thread_pool;

static struct loaded {
    enum ggml_type type;
    const void *weight;
    void *file_weight, *workspace;
    size_t workspace_bytes;
    instance *instances; /* [copy][algorithm] */
    int64_t instance_count;
} loaded;

static void discard_log(enum ggml_log_level level, const char *text, void *user)
{
    (void)level, (void)text, (void)user;
}

static affine_status open_library(bench_worker *worker)
{
    ggml_log_set(discard_log, NULL);
    device = ggml_backend_reg_dev_get(ggml_backend_cpu_reg(), 0);
    struct ggml_threadpool_params parameters = ggml_threadpool_params_default(worker->threads);
    thread_pool = ggml_threadpool_new(&parameters);
    snprintf(worker->version, sizeof worker->version, "ggml %s%s%s%s", ggml_version(),
             ggml_cpu_has_avx2() ? ", AVX2" : "", ggml_cpu_has_avx512() ? ", AVX-512" : "",
             ggml_cpu_has_neon() ? ", NEON" : "");
    return AFFINE_OK;
}

static affine_status read_file_weight(const bench_worker *worker)
{
    struct gguf_context *header = gguf_init_from_file(worker->checkpoint, (struct gguf_init_params){.no_alloc = true});
    json_t *key = json_sprintf("%s.weight", worker->layer);
    const int64_t index = header ? gguf_find_tensor(header, json_string_value(key)) : -1;
    json_decref(key);
    FILE *file = index >= 0 ? fopen(worker->checkpoint, "rb") : NULL;
    if (file) {
        const size_t size_bytes = gguf_get_tensor_size(header, index);
        const size_t offset = gguf_get_data_offset(header) + gguf_get_tensor_offset(header, index);
        loaded.type = gguf_get_tensor_type(header, index);
        if ((loaded.file_weight = malloc(size_bytes)) && fseek(file, (long)offset, SEEK_SET) == 0 &&
            fread(loaded.file_weight, size_bytes, 1, file) == 1)
            loaded.weight = loaded.file_weight;
        fclose(file);
    }
    gguf_free(header);
    return loaded.weight ? AFFINE_OK : AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED, "it reads only a GGUF file's types");
}

static ggml_backend_buffer_type_t get_repacking_buffer_type(void)
{
    ggml_backend_dev_get_extra_bufts_t get_types;
    void *address = ggml_backend_reg_get_proc_address(ggml_backend_cpu_reg(), "ggml_backend_dev_get_extra_bufts");
    memcpy((void *)&get_types, (void *)&address, sizeof address);
    for (ggml_backend_buffer_type_t *type = address ? get_types(device) : NULL; type && *type; type++)
        if (strstr(ggml_backend_buft_name(*type), "REPACK"))
            return *type;
    return NULL;
}

static struct ggml_tensor *add_activation(struct ggml_context *context, const bench_case *spec, struct ggml_tensor *z)
{
    if (spec->gated)
        return ggml_swiglu(context, z);
    return spec->activation == AFFINE_ACTIVATION_NONE ? z : ggml_relu_inplace(context, z);
}

static struct ggml_tensor *add_input(struct ggml_context *context, const bench_case *spec, int index)
{
    const bench_tensor *tensor = &spec->tensors[index];
    return tensor->rows > 0 ? ggml_new_tensor_2d(context, GGML_TYPE_F32, tensor->columns, tensor->rows) : NULL;
}

static void write_input(const bench_worker *worker, struct ggml_tensor *tensor, int index)
{
    const void *source = bench_get_data(&worker->spec, worker->host_buffer, index);
    for (int64_t i = 0; tensor && i < ggml_nelements(tensor); i++)
        ((float *)tensor->data)[i] = (float)affine_load(source, worker->spec.dtype, i);
}

/* Leaves created->graph NULL if the buffer type cannot hold the weight. */
static void create_instance(const bench_worker *worker, ggml_backend_buffer_type_t weight_buffer_type,
                            instance *created)
{
    const bench_case *spec = &worker->spec;
    const struct ggml_init_params parameters = {
        MAX_GRAPH_NODES * ggml_tensor_overhead() + ggml_graph_overhead_custom(MAX_GRAPH_NODES, false), NULL, true};
    struct ggml_context *context = created->context = ggml_init(parameters);
    created->weight_context = ggml_init(parameters);
    struct ggml_tensor *weight =
        ggml_new_tensor_2d(created->weight_context, loaded.type, spec->widths[0], spec->tensors[BENCH_WEIGHT].rows);
    struct ggml_tensor *x = add_input(context, spec, BENCH_X), *bias = add_input(context, spec, BENCH_BIAS),
                       *residual = add_input(context, spec, BENCH_RESIDUAL);
    struct ggml_tensor *product = ggml_mul_mat(context, weight, x);
    struct ggml_tensor *y = add_activation(context, spec, bias ? ggml_add_inplace(context, product, bias) : product);
    created->y = residual ? ggml_add_inplace(context, y, residual) : y;
    created->weight_buffer = ggml_backend_alloc_ctx_tensors_from_buft(created->weight_context, weight_buffer_type);
    created->buffer = ggml_backend_alloc_ctx_tensors_from_buft(context, ggml_backend_cpu_buffer_type());
    if (!created->weight_buffer || !created->buffer || !ggml_backend_dev_supports_op(device, product))
        return;
    ggml_backend_tensor_set(weight, loaded.weight, 0, ggml_nbytes(weight));
    write_input(worker, x, BENCH_X);
    write_input(worker, bias, BENCH_BIAS);
    write_input(worker, residual, BENCH_RESIDUAL);
    created->graph = ggml_new_graph_custom(context, MAX_GRAPH_NODES, false);
    ggml_build_forward_expand(created->graph, created->y);
    created->plan = ggml_graph_plan(created->graph, worker->threads, thread_pool);
    if (created->plan.work_size > loaded.workspace_bytes)
        loaded.workspace_bytes = created->plan.work_size;
}

static affine_status load(bench_worker *worker)
{
    const bench_case *spec = &worker->spec;
    if (spec->kind != BENCH_FORWARD || spec->group_count > 1 || spec->dtype == AFFINE_F64 ||
        (spec->gated ? spec->activation != AFFINE_ACTIVATION_SILU : spec->activation > AFFINE_ACTIVATION_RELU))
        return AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED, "it has only one layer's forward pass, with ReLU or SwiGLU");
    if (bench_is_quantized(spec)) {
        AFFINE_TRY(read_file_weight(worker));
        worker->quantizes_x = true;
    } else {
        static const enum ggml_type types[] = {
            [AFFINE_F32] = GGML_TYPE_F32, [AFFINE_F16] = GGML_TYPE_F16, [AFFINE_BF16] = GGML_TYPE_BF16};
        loaded.type = types[spec->dtype];
        loaded.weight = bench_get_data(spec, worker->host_buffer, BENCH_WEIGHT);
    }
    if (!(loaded.instances = calloc((size_t)worker->copy_count * ALGORITHM_COUNT, sizeof(instance))))
        return AFFINE_FAIL(AFFINE_ERROR_MEMORY, "out of host memory for %" PRId64 " graphs", worker->copy_count);
    loaded.instance_count = worker->copy_count * ALGORITHM_COUNT;
    const ggml_backend_buffer_type_t buffer_types[] = {ggml_backend_cpu_buffer_type(), get_repacking_buffer_type()};
    worker->algorithms[AS_STORED] = "mul_mat";
    worker->algorithms[REPACKED] = buffer_types[REPACKED] ? "mul_mat, repacked" : NULL;
    for (int64_t i = 0; i < loaded.instance_count; i++) {
        if (worker->algorithms[i % ALGORITHM_COUNT])
            create_instance(worker, buffer_types[i % ALGORITHM_COUNT], &loaded.instances[i]);
        if (!loaded.instances[i].graph)
            worker->algorithms[i % ALGORITHM_COUNT] = NULL;
    }
    if (!worker->algorithms[AS_STORED] || !(loaded.workspace = malloc(loaded.workspace_bytes + 1)))
        return AFFINE_FAIL(AFFINE_ERROR_MEMORY, "out of host memory for ggml's tensors");
    return AFFINE_OK;
}

static affine_status run(const bench_worker *worker, int algorithm, int64_t copy)
{
    instance *selected = &loaded.instances[copy * ALGORITHM_COUNT + algorithm];
    selected->plan.work_data = loaded.workspace;
    if (ggml_graph_compute(selected->graph, &selected->plan) != GGML_STATUS_SUCCESS)
        return AFFINE_FAIL(AFFINE_ERROR_DEVICE, "ggml_graph_compute failed");
    for (int64_t i = 0; worker->is_verifying && i < ggml_nelements(selected->y); i++)
        affine_store(bench_get_operand(worker, copy, BENCH_Y), worker->spec.dtype, i, ((float *)selected->y->data)[i]);
    return AFFINE_OK;
}

static void unload(void)
{
    for (const instance *item = loaded.instances; loaded.instance_count-- > 0; item++) {
        ggml_backend_buffer_free(item->weight_buffer);
        ggml_backend_buffer_free(item->buffer);
        ggml_free(item->weight_context);
        ggml_free(item->context);
    }
    free(loaded.instances);
    free(loaded.file_weight);
    free(loaded.workspace);
    loaded = (struct loaded){0};
}

int main(void)
{
    return bench_serve(&(bench_contender){.open = open_library, .load = load, .run = run, .unload = unload}, NULL);
}
