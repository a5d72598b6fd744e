/* Selects a weight's format, and applies the checks that all formats share. */
#include "checkpoint/formats/table.h"

#include "checkpoint/formats/tensors.h"
#include "checkpoint/gguf_types.h"
#include "checkpoint/key_words.h"
#include "checkpoint/metadata.h"

/* Where two formats share keys, the first is the more specific. */
static const affine_file_format *const formats[] = {
    &affine_gguf_format, &affine_bitsandbytes_format,   &affine_eight_bit_format, &affine_fp4_format,
    &affine_awq_format,  &affine_packed_integer_format, &affine_gptq_format,      &affine_mxfp4_block_format,
};

/* The bias is found separately. The others are for engines that quantize x, y or the KV cache, or are redundant. */
static bool is_ignored_leaf(affine_text leaf)
{
    return affine_is_one_of(leaf,
                            AFFINE_WORDS("bias", "input_scale", "input_zero_point", "input_global_scale",
                                         "input_scale_ub", "activation_scale", "output_scale", "output_zero_point",
                                         "q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale", "weight_shape"));
}

static bool is_accounted_for(const affine_stored_weight *weight, const affine_tensor_record *tensor)
{
    for (int i = 0; i < weight->companion_count; i++)
        if (weight->companions[i] == tensor)
            return true;
    return tensor == weight->planes[AFFINE_CODE_PLANE].tensor;
}

static affine_status check_tensors_under(const affine_weight_query *query, const affine_stored_weight *weight,
                                         const affine_key *prefix)
{
    affine_prefix_iterator iterator = {query->checkpoint, prefix, 0, 0};
    for (const affine_tensor_record *tensor; (tensor = affine_get_next_tensor(&iterator));) {
        const affine_text key = affine_get_tensor_key(tensor);
        const affine_text leaf = affine_get_tail(key, affine_get_key_length(prefix));
        /* An empty name is a prefix of every key. */
        const bool is_other_layer = leaf.length == key.length && affine_get_module(key).length > 0 &&
                                    !affine_text_equals(affine_get_first_component(key), "weight");
        if (!is_accounted_for(weight, tensor) && !is_ignored_leaf(leaf) && !is_other_layer)
            return AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED, "the %s weight %s also depends on %s, which is not supported",
                               weight->format->name, affine_quote_text(query->key).text, AFFINE_QUOTED_KEY(tensor));
    }
    return AFFINE_OK;
}

/* An unknown tensor may change what the codes mean, or rescale x. */
static affine_status check_other_tensors(const affine_weight_query *query, const affine_stored_weight *weight)
{
    const affine_key *prefix = AFFINE_KEY(query->module, {".", query->module.length > 0});
    AFFINE_TRY(check_tensors_under(query, weight, prefix));
    if (affine_compare_prefix(prefix, affine_get_tensor_key(weight->planes[AFFINE_CODE_PLANE].tensor)) == 0)
        return AFFINE_OK;
    return check_tensors_under(query, weight, AFFINE_KEY(query->module, AFFINE_TEXT("_")));
}

/* ComfyUI uses the same keys for NVFP4 and MXFP8 scales in cuBLASLt's tiled order, and for int8 weights that need a
 * rotated x. Only this metadata entry tells them apart. */
static affine_status check_not_comfyui_layout(const affine_stored_weight *weight)
{
    const affine_tensor_record *codes = weight->planes[AFFINE_CODE_PLANE].tensor;
    if ((weight->quantization.format == AFFINE_WEIGHT_FP8 && weight->planes[AFFINE_SCALE_PLANE].is_shared) ||
        !affine_find_metadata(codes->shard, "_quantization_metadata"))
        return AFFINE_OK;
    return AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED,
                       "%s is in a file with \"_quantization_metadata\": of ComfyUI's formats, only FP8 with one scale "
                       "per tensor is supported",
                       AFFINE_QUOTED_KEY(codes));
}

static affine_status describe_weight(const affine_weight_query *query, affine_stored_weight *weight)
{
    const affine_quantization_config *config = &query->checkpoint->config;
    if (config->status != AFFINE_OK)
        return AFFINE_FAIL(config->status, "%s is quantized: %s", affine_quote_text(query->key).text, config->error);
    AFFINE_TRY(weight->format->describe(query, weight));
    AFFINE_TRY(check_not_comfyui_layout(weight));
    if (weight->rows < 1 || weight->columns < 1 || weight->columns > INT32_MAX - AFFINE_BLOCK_COLUMNS)
        return AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED,
                           "%s is [%" PRId64 ", %" PRId64 "], but a quantized weight has 1 to %d input features and is "
                           "not empty",
                           affine_quote_text(query->key).text, weight->rows, weight->columns,
                           INT32_MAX - AFFINE_BLOCK_COLUMNS);
    if (!weight->group_indices)
        weight->group_count = affine_ceil_div(weight->columns, weight->quantization.group_size);
    return check_other_tensors(query, weight);
}

affine_status affine_find_quantized_weight(const affine_checkpoint *checkpoint, affine_text key, bool is_transposed,
                                           affine_stored_weight *weight)
{
    const affine_weight_query query = {
        .checkpoint = checkpoint,
        .key = key,
        .module = affine_text_equals(affine_get_leaf(key), "weight") ? affine_get_module(key) : key,
        .tensor = affine_find_tensor(&checkpoint->tensors, AFFINE_KEY(key)),
        .is_transposed = is_transposed,
    };
    *weight = (affine_stored_weight){0};
    for (size_t i = 0; !weight->format && i < AFFINE_COUNT(formats); i++)
        weight->format = formats[i]->recognize(&query) ? formats[i] : NULL;
    return weight->format ? describe_weight(&query, weight) : AFFINE_OK;
}
