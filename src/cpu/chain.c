/* Fused chain: each thread runs a block of rows through all layers, so intermediate activations stay in its cache and
 * no barrier separates the layers. Each layer uses the same plan as a standalone GEMM, so the results are bitwise
 * identical. */
#include "core/packed_weight.h"
#include "cpu/gemm.h"
#include "cpu/kernel_table.h"
#include "cpu/operations.h"
#include "cpu/parallel.h"

/* Every row block repacks the weights. MIN_ROW_BLOCK rows amortize that cost. */
enum { MIN_ROW_BLOCK = 16 * AFFINE_MR, MAX_ROW_BLOCK = 64 * AFFINE_MR };

typedef struct {
    affine_problem problem;
    affine_blocking blocking;
    const void *packed_w;
} layer_plan;

typedef struct {
    const affine_chain_params *params;
    const layer_plan *plans;
    int64_t row_block;
    char *workspace; /* per thread: two ping-pong activation buffers, then the GEMM workspace */
    int64_t hidden_bytes, thread_bytes;
} chain_args;

static int64_t get_hidden_stride(const affine_chain_params *params, int64_t columns)
{
    return affine_round_up(columns, AFFINE_CACHE_LINE / affine_get_size_bytes(params->x.dtype, 1));
}

static affine_problem make_layer_problem(const affine_chain_params *params, int64_t index)
{
    const affine_linear *layer = params->layers[index];
    const affine_dtype dtype = params->x.dtype;
    const affine_layout hidden_x = {get_hidden_stride(params, layer->in_features), 0, AFFINE_CACHE_LINE, dtype};
    const affine_layout hidden_y = {get_hidden_stride(params, layer->out_features), 0, AFFINE_CACHE_LINE, dtype};
    return (affine_problem){
        .m = params->x.rows,
        .n = layer->out_features,
        .k = layer->in_features,
        .groups = 1,
        .x = index == 0 ? affine_make_layout(params->x, 1) : hidden_x,
        .w = {layer->in_features, 0, AFFINE_MAX_ALIGNMENT, dtype},
        .bias = {0, 0, layer->has_bias ? AFFINE_MAX_ALIGNMENT : 0, dtype},
        .y = index == params->count - 1 ? affine_make_layout(params->y, 1) : hidden_y,
        .activation = layer->activation,
        .gated = layer->gated,
        .w_frozen = affine_is_frozen(layer),
    };
}

static int64_t get_max_hidden_row_bytes(const affine_chain_params *params)
{
    int64_t max_columns = 0;
    for (int64_t i = 0; i + 1 < params->count; i++)
        max_columns = affine_max(max_columns, params->layers[i]->out_features);
    return affine_get_size_bytes(params->x.dtype, get_hidden_stride(params, max_columns));
}

static bool supports_chain(const affine_chain_params *params, const affine_device_properties *properties)
{
    (void)properties;
    for (int64_t i = 0; i < params->count; i++)
        if (params->layers[i]->in_features == 0)
            return false;
    return params->pass == AFFINE_CHAIN_INFERENCE;
}

/* Requires a row block per thread, and weights that fit in L2: repacking larger ones costs more than fusion saves. */
static bool is_preferred(const affine_chain_params *params, const affine_device_properties *properties)
{
    if (params->count < 2 || params->x.rows < MIN_ROW_BLOCK * (int64_t)properties->processor_count)
        return false;
    double weight_bytes = 0;
    for (int64_t i = 0; i < params->count; i++) {
        const affine_linear *layer = params->layers[i];
        weight_bytes +=
            (double)affine_get_size_bytes(params->x.dtype, layer->in_features * affine_count_weight_rows(layer));
    }
    return weight_bytes <= (double)properties->l2_bytes &&
           2 * MIN_ROW_BLOCK * get_max_hidden_row_bytes(params) <= properties->l2_bytes;
}

static void run_row_block(void *argument, int64_t index, int thread)
{
    const chain_args *args = argument;
    const affine_chain_params *params = args->params;
    const affine_matrix x =
        affine_get_submatrix(params->x, index * args->row_block, 0, args->row_block, params->x.columns);
    char *workspace = args->workspace + thread * args->thread_bytes;
    affine_operands operands = {.y = x.data, .workspace = workspace + 2 * args->hidden_bytes};
    for (int64_t i = 0; i < params->count; i++) {
        affine_problem problem = args->plans[i].problem;
        problem.m = x.rows;
        operands.x = operands.y;
        operands.w = affine_get_weight_matrix(params->layers[i]).data;
        operands.packed_w = args->plans[i].packed_w;
        operands.bias = affine_get_bias_matrix(params->layers[i]).data;
        operands.y = i < params->count - 1 ? workspace + i % 2 * args->hidden_bytes
                                           : affine_get_element_address(params->y.data, params->y.dtype,
                                                                        index * args->row_block * params->y.row_stride);
        affine_run_gemm(&problem, &operands, &args->plans[i].blocking, NULL);
    }
}

/* Without memory for a packed weight, a frozen layer runs as an unfrozen one. */
static affine_status plan_layer(affine_device_state *device, const affine_chain_params *params, int64_t index,
                                layer_plan *plan)
{
    const affine_isa *isa = affine_get_isa(device);
    const affine_gemm_microkernels *microkernels = isa->gemm[params->x.dtype];
    const affine_device_properties single_thread = {.processor_count = 1, .l2_bytes = device->properties.l2_bytes};
    *plan = (layer_plan){.problem = make_layer_problem(params, index)};
    affine_cpu_config config = affine_select_cpu_config(&plan->problem, microkernels);
    if (config.algorithm == AFFINE_PREPACKED_GEMM) {
        affine_plan request = {.problem = plan->problem, .kernel = &isa->kernel};
        affine_request_prepacked_weight(&request);
        AFFINE_TRY(affine_get_packed_weight(device, params->layers[index]->weight.packed, &request, &plan->packed_w));
        plan->problem.w_frozen = plan->packed_w != NULL;
        config = affine_select_cpu_config(&plan->problem, microkernels);
    }
    plan->blocking = affine_plan_blocking(&plan->problem, microkernels, config, &single_thread);
    return AFFINE_OK;
}

/* Reserves `bytes` of workspace, and stores the plans at its start. */
static affine_status plan_layers(affine_device_state *device, chain_args *args, int64_t bytes)
{
    AFFINE_TRY(affine_workspace_reserve(device, &device->workspace, (size_t)bytes));
    layer_plan *plans = device->workspace.memory;
    args->plans = plans;
    for (int64_t i = 0; i < args->params->count; i++)
        AFFINE_TRY(plan_layer(device, args->params, i, &plans[i]));
    return AFFINE_OK;
}

static affine_status run_chain(affine_device_state *device, const affine_chain_params *params)
{
    const int64_t plan_bytes = affine_round_up(params->count * (int64_t)sizeof(layer_plan), AFFINE_CACHE_LINE);
    chain_args args = {.params = params};
    AFFINE_TRY(plan_layers(device, &args, plan_bytes));
    double cycles = 0;
    int64_t gemm_bytes = 0;
    for (const layer_plan *plan = args.plans; plan < args.plans + params->count; plan++) {
        cycles += affine_estimate_cycles(&plan->problem, plan->blocking.microkernels);
        gemm_bytes = affine_max(gemm_bytes, (int64_t)affine_get_workspace_bytes(&plan->blocking));
    }
    const int thread_count = device->properties.processor_count,
              worker_count = affine_select_thread_count(cycles, thread_count);
    const int64_t rows = params->x.rows, row_bytes = get_max_hidden_row_bytes(params);
    const int64_t max_rows = affine_min(
        affine_max(device->properties.l2_bytes / 4 / affine_max(row_bytes, 1), MIN_ROW_BLOCK), MAX_ROW_BLOCK);
    const int64_t block_count = affine_round_up(affine_ceil_div(rows, max_rows), worker_count);
    args.row_block = affine_round_up(affine_ceil_div(rows, block_count), AFFINE_MR);
    args.hidden_bytes = args.row_block * row_bytes;
    args.thread_bytes = 2 * args.hidden_bytes + gemm_bytes;

    const int64_t bytes = plan_bytes + worker_count * args.thread_bytes;
    if ((size_t)bytes > device->workspace.size) /* Reallocation discards the plans. */
        AFFINE_TRY(plan_layers(device, &args, bytes));
    args.workspace = (char *)device->workspace.memory + plan_bytes;
    affine_parallel_for_workers(&device->executor, worker_count, affine_ceil_div(rows, args.row_block), run_row_block,
                                &args);
    return AFFINE_OK;
}

const affine_chain_kernel affine_cpu_chain = {
    .name = "cpu.chain", .supports = supports_chain, .is_preferred = is_preferred, .run = run_chain};
