#include "case.h"

#include "core/random.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const double max_bytes = 0x1p40;

const char *const bench_tensor_names[BENCH_TENSOR_COUNT] = {"x",           "residual", "preactivation", "grad_y",
                                                            "target",      "offsets",  [BENCH_Y] = "y", "grad_x",
                                                            "grad_weight", "grad_bias"};

typedef struct {
    const char *name;
    size_t offset; /* in bench_case */
} modifier;

static const modifier count_modifiers[] = {
    {"groups=", offsetof(bench_case, group_count)},
    {"experts=", offsetof(bench_case, expert_count)},
    {"stored=", offsetof(bench_case, stored_bytes)},
    {"repeat=", offsetof(bench_case, repeat_count)},
};

static const modifier flag_modifiers[] = {
    {"gated", offsetof(bench_case, gated)},
    {"residual", offsetof(bench_case, residual)},
    {"frozen", offsetof(bench_case, frozen)},
    {"interleaved", offsetof(bench_case, interleaved)},
    {"quantize_activations", offsetof(bench_case, quantize_activations)},
    {"batch_invariant", offsetof(bench_case, batch_invariant)},
};

/* Parses an integer from 1 to 2^31 - 1. Returns 0 for anything else. */
static int64_t parse_size(const char **text)
{
    if (!isdigit((unsigned char)**text))
        return 0;
    char *end;
    const int64_t size = strtoll(*text, &end, 10);
    *text = end;
    return size <= INT32_MAX ? size : 0;
}

static bool parse_shape(const char *token, bench_case *spec)
{
    int count = 0;
    spec->rows = parse_size(&token);
    while (*token == 'x' && count <= BENCH_MAX_LAYERS) {
        token++;
        if (!(spec->widths[count++] = parse_size(&token)))
            return false;
    }
    spec->layer_count = count - 1;
    return spec->rows > 0 && count >= 2 && !*token;
}

static bool parse_modifier(const char *token, bench_case *spec)
{
    for (affine_dtype dtype = 0; dtype <= AFFINE_F64; dtype++)
        if (strcmp(token, affine_dtype_name(dtype)) == 0)
            return spec->dtype = dtype, true;
    for (affine_activation activation = 0; affine_activation_name(activation); activation++)
        if (strcmp(token, affine_activation_name(activation)) == 0)
            return spec->activation = activation, true;
    if (bench_find_weight_type(token))
        return spec->weight_type = bench_find_weight_type(token), true;
    for (size_t i = 0; i < AFFINE_COUNT(count_modifiers); i++) {
        if (strncmp(token, count_modifiers[i].name, strlen(count_modifiers[i].name)) == 0) {
            token += strlen(count_modifiers[i].name);
            return (*(int64_t *)((char *)spec + count_modifiers[i].offset) = parse_size(&token)) && !*token;
        }
    }
    for (size_t i = 0; i < AFFINE_COUNT(flag_modifiers); i++)
        if (strcmp(token, flag_modifiers[i].name) == 0)
            return *((bool *)spec + flag_modifiers[i].offset) = true;
    if (strcmp(token, "nobias") == 0)
        spec->bias = false;
    else if (strcmp(token, "backward") == 0)
        spec->kind = BENCH_BACKWARD;
    else if (strcmp(token, "train") == 0)
        spec->kind = BENCH_TRAIN;
    else
        return false;
    return true;
}

int64_t bench_get_expert_offset(const bench_case *spec, int64_t expert)
{
    const double jitter = expert % spec->expert_count == 0 ? 0 : affine_uniform(BENCH_OFFSETS, (uint64_t)expert) / 2;
    return (int64_t)(((double)expert + jitter) * (double)spec->rows / (double)spec->expert_count);
}

static void set_tensor_shapes(bench_case *spec)
{
    bench_tensor *tensors = spec->tensors;
    const affine_dtype dtype = spec->dtype;
    const int64_t matrix_count = affine_max(spec->expert_count, 1);
    const bench_tensor y = {0, dtype, spec->rows, spec->widths[spec->layer_count]};
    tensors[BENCH_X] = (bench_tensor){0, dtype, spec->rows, spec->widths[0]};
    for (int i = 0; i < spec->layer_count; i++) {
        const int64_t features = spec->widths[i + 1] * (spec->gated && bench_is_activated(spec, i) ? 2 : 1);
        tensors[BENCH_WEIGHT + i] = (bench_tensor){0, dtype, matrix_count * features, spec->widths[i]};
        tensors[BENCH_BIAS + i] = (bench_tensor){0, dtype, matrix_count * spec->bias, features};
    }
    if (spec->expert_count > 0)
        tensors[BENCH_OFFSETS] = (bench_tensor){0, AFFINE_I32, 1, spec->expert_count + 1};
    if (spec->residual)
        tensors[BENCH_RESIDUAL] = y;
    if (spec->kind == BENCH_TRAIN)
        tensors[BENCH_TARGET] = (bench_tensor){0, AFFINE_F32, 1, spec->rows};
    tensors[spec->kind == BENCH_BACKWARD ? BENCH_GRAD_Y : BENCH_Y] = y;
    if (spec->kind != BENCH_BACKWARD)
        return;
    tensors[BENCH_GRAD_X] = tensors[BENCH_X];
    tensors[BENCH_GRAD_WEIGHT] = tensors[BENCH_WEIGHT];
    tensors[BENCH_GRAD_BIAS] = tensors[BENCH_BIAS];
    tensors[BENCH_BIAS].rows = 0;
    if (spec->activation != AFFINE_ACTIVATION_NONE || spec->gated)
        tensors[BENCH_PREACTIVATION] = (bench_tensor){0, dtype, spec->rows, tensors[BENCH_WEIGHT].rows};
}

static double count_elements(const bench_case *spec, int tensor)
{
    return (double)spec->group_count * (double)spec->tensors[tensor].rows * (double)spec->tensors[tensor].columns;
}

/* The bytes of the first layer's weight that a call must read. */
static double count_weight_bytes(const bench_case *spec)
{
    const double count = count_elements(spec, BENCH_WEIGHT);
    if (bench_is_quantized(spec))
        return spec->weight_type ? count * spec->weight_type->bits / 8 : (double)spec->stored_bytes;
    double active_fraction = spec->expert_count > 0 ? 0 : 1;
    for (int64_t i = 0; i < spec->expert_count; i++)
        if (bench_get_expert_offset(spec, i + 1) > bench_get_expert_offset(spec, i))
            active_fraction += 1 / (double)spec->expert_count;
    return active_fraction * count * (double)affine_dtype_size(spec->dtype);
}

static bool compute_layout(bench_case *spec)
{
    for (int i = 0; i < BENCH_TENSOR_COUNT; i++) {
        const double bytes = count_elements(spec, i) * (double)affine_dtype_size(spec->tensors[i].dtype);
        if ((double)spec->buffer_bytes + bytes > max_bytes)
            return false;
        spec->bytes += i == BENCH_WEIGHT ? count_weight_bytes(spec) : bytes;
        spec->tensors[i].offset = spec->buffer_bytes;
        spec->buffer_bytes += (size_t)affine_round_up((int64_t)bytes, BENCH_ALIGNMENT);
    }
    spec->outputs_offset = spec->tensors[BENCH_Y].offset;
    for (int i = 0; i < spec->layer_count; i++) {
        /* Training does not compute the gradient of the first layer's input. */
        const int gemm_count = spec->kind == BENCH_BACKWARD ? 2 : spec->kind == BENCH_TRAIN ? 2 + (i > 0) : 1;
        spec->flops += 2.0 * gemm_count * (double)spec->rows * count_elements(spec, BENCH_WEIGHT + i) /
                       (double)affine_max(spec->expert_count, 1);
    }
    return true;
}

#define FAIL_CASE(text, format, ...) AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "\"%.320s\": " format, text, __VA_ARGS__)

static affine_status check_weight_modifiers(const char *text, const bench_case *spec)
{
    if (spec->frozen && (spec->kind == BENCH_BACKWARD || spec->kind == BENCH_TRAIN || spec->group_count > 1))
        return FAIL_CASE(text, "%s is only for a forward pass without groups", "frozen");
    const bool is_one_matrix = spec->kind == BENCH_FORWARD && spec->group_count == 1;
    if (bench_is_quantized(spec) && (!is_one_matrix || spec->dtype == AFFINE_F64))
        return FAIL_CASE(text, "a quantized weight is only for the forward pass of one layer, without groups or %s",
                         "f64");
    if (spec->weight_type && spec->widths[0] % spec->weight_type->block_size != 0)
        return FAIL_CASE(text, "%s needs IN to be a multiple of %d", spec->weight_type->name,
                         spec->weight_type->block_size);
    if (spec->expert_count > BENCH_MAX_EXPERTS ||
        (spec->expert_count > 0 && (!is_one_matrix || spec->frozen || bench_is_quantized(spec))))
        return FAIL_CASE(text, "up to %d experts are only for the forward pass of one dense layer, without groups",
                         BENCH_MAX_EXPERTS);
    return AFFINE_OK;
}

affine_status bench_parse_case(const char *text, bench_case *spec)
{
    *spec = (bench_case){.bias = true, .group_count = 1};
    bench_case_text tokens;
    if (snprintf(tokens.text, sizeof tokens.text, "%s", text) >= (int)sizeof tokens.text)
        return FAIL_CASE(text, "a case has fewer than %zu characters", sizeof tokens.text);
    char *rest = tokens.text;
    if (!parse_shape(strsep(&rest, ","), spec))
        return FAIL_CASE(text, "a shape is ROWSxINxOUT, with up to %d OUTs for a chain and sizes from 1 to %d",
                         BENCH_MAX_LAYERS, INT32_MAX);
    for (const char *token; (token = strsep(&rest, ","));)
        if (!parse_modifier(token, spec))
            return FAIL_CASE(text, "\"%s\" is not a modifier: affine-bench --help lists them", token);
    if (spec->kind == BENCH_FORWARD && spec->layer_count > 1)
        spec->kind = BENCH_CHAIN;
    if (spec->residual && spec->kind != BENCH_FORWARD)
        return FAIL_CASE(text, "%s is only for the forward pass of one layer", "residual");
    if (spec->kind == BENCH_BACKWARD ? spec->layer_count > 1 : spec->kind != BENCH_FORWARD && spec->group_count > 1)
        return FAIL_CASE(text, "%s is not for chains or training",
                         spec->kind == BENCH_BACKWARD ? "backward" : "groups");
    AFFINE_TRY(check_weight_modifiers(text, spec));
    set_tensor_shapes(spec);
    return compute_layout(spec) ? AFFINE_OK : FAIL_CASE(text, "its tensors have more than %.0f bytes", max_bytes);
}

bench_case_text bench_format_case(const bench_case *spec)
{
    bench_case_text result;
    char *end = result.text + sprintf(result.text, "%" PRId64, spec->rows);
    for (int i = 0; i <= spec->layer_count; i++)
        end += sprintf(end, "x%" PRId64, spec->widths[i]);
    end += sprintf(end, ",%s", affine_dtype_name(spec->dtype));
    if (spec->activation != AFFINE_ACTIVATION_NONE)
        end += sprintf(end, ",%s", affine_activation_name(spec->activation));
    if (spec->group_count > 1)
        end += sprintf(end, ",groups=%" PRId64, spec->group_count);
    end += sprintf(end, "%s%s%s%s%s%s", spec->bias ? "" : ",nobias", spec->gated ? ",gated" : "",
                   spec->residual ? ",residual" : "",
                   spec->kind == BENCH_BACKWARD ? ",backward"
                   : spec->kind == BENCH_TRAIN  ? ",train"
                                                : "",
                   spec->frozen ? ",frozen" : "", spec->interleaved ? ",interleaved" : "");
    if (spec->weight_type)
        end += sprintf(end, ",%s", spec->weight_type->name);
    end += sprintf(end, "%s%s", spec->quantize_activations ? ",quantize_activations" : "",
                   spec->batch_invariant ? ",batch_invariant" : "");
    for (size_t i = 1; i < AFFINE_COUNT(count_modifiers); i++) {
        const int64_t count = *(const int64_t *)((const char *)spec + count_modifiers[i].offset);
        if (count > 0)
            end += sprintf(end, ",%s%" PRId64, count_modifiers[i].name, count);
    }
    return result;
}

bool bench_read_list_item(const char **list, bench_list_item item)
{
    int length;
    if (sscanf(*list, "%79s%n", item, &length) != 1)
        return false;
    *list += length;
    return true;
}

int bench_get_shape(const bench_case *spec, int tensor, int64_t shape[3])
{
    const bool is_bias = (tensor >= BENCH_BIAS && tensor < BENCH_Y) || tensor == BENCH_GRAD_BIAS;
    const bool has_experts = spec->expert_count > 0 && tensor >= BENCH_WEIGHT && tensor < BENCH_Y;
    int rank = 0;
    if (spec->group_count > 1 || has_experts)
        shape[rank++] = has_experts ? spec->expert_count : spec->group_count;
    if (!is_bias && tensor != BENCH_TARGET && tensor != BENCH_OFFSETS)
        shape[rank++] = spec->tensors[tensor].rows / (has_experts ? spec->expert_count : 1);
    shape[rank++] = spec->tensors[tensor].columns;
    return rank;
}
