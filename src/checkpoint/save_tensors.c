/* Describes the tensors of a saved module. */
#include "checkpoint/save_state.h"

affine_status affine_create_saved_string(affine_save_state *state, affine_key key, const char **string)
{
    char *copy;
    AFFINE_TRY(affine_join_key(&key, &copy));
    *string = copy;
    const affine_status status = affine_list_append(&state->strings, &copy, 1, sizeof copy);
    if (status != AFFINE_OK)
        free(copy);
    return status;
}

affine_status affine_add_saved_tensor(affine_save_state *state, const char *key, affine_output_tensor tensor)
{
    if (json_is_true(json_object_get(state->new_keys, key)))
        return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "two tensors have the key %s", AFFINE_QUOTED(key));
    tensor.key = affine_make_text(key);
    AFFINE_TRY(affine_set_json_member(state->new_keys, tensor.key, json_true()));
    return affine_list_append(&state->tensors, &tensor, 1, sizeof tensor);
}

affine_status affine_delete_saved_key(affine_save_state *state, const char *key)
{
    if (!state->old_file || json_object_get(state->new_keys, key))
        return AFFINE_OK;
    return affine_set_json_member(state->new_keys, affine_make_text(key), json_false());
}

static int64_t count_part_matrices(const affine_saved_module *module)
{
    return module->part.group == AFFINE_ALL_GROUPS ? module->layer->group_count : 1;
}

/* Returns the rows x columns submatrix, which has no address if it is empty. */
static affine_matrix get_block(affine_matrix matrix, int64_t row, int64_t column, int64_t rows, int64_t columns)
{
    return rows * columns > 0 ? affine_get_submatrix(matrix, row, column, rows, columns)
                              : (affine_matrix){.dtype = matrix.dtype};
}

static affine_status add_dense_weight(affine_save_state *state, const affine_saved_module *module)
{
    const affine_linear *layer = module->layer;
    const affine_source_part *part = &module->part;
    const affine_weight_segment *segment = affine_find_segment(layer, part->first_row);
    const affine_matrix weight = segment ? affine_get_dense_segment(layer, segment) : affine_get_weight_matrix(layer);
    const int64_t group_rows = weight.rows / affine_count_matrices(layer), columns = weight.columns;
    const int64_t row = affine_max(part->group, 0) * group_rows + part->first_row - (segment ? segment->first_row : 0);
    affine_output_tensor tensor = {
        .rank = part->group == AFFINE_ALL_GROUPS ? 3 : 2,
        .shape = {layer->group_count},
        .batch = {get_block(weight, row, 0, part->rows, columns), count_part_matrices(module),
                  group_rows * weight.row_stride},
        .transposed = part->keys.transposed != NULL,
    };
    tensor.shape[tensor.rank - 2] = tensor.transposed ? columns : part->rows;
    tensor.shape[tensor.rank - 1] = tensor.transposed ? part->rows : columns;
    return affine_add_saved_tensor(state, part->keys.weight_key, tensor);
}

static affine_status add_bias(affine_save_state *state, const affine_saved_module *module)
{
    const affine_source_part *part = &module->part;
    const int64_t rows = count_part_matrices(module);
    affine_output_tensor tensor = {
        .rank = part->bias_rank,
        .batch = {get_block(affine_get_bias_matrix(module->layer), affine_max(part->group, 0), part->first_row, rows,
                            part->rows),
                  1, 0},
    };
    const int rank = (int)affine_min(tensor.rank, AFFINE_MAX_RANK);
    for (int i = 0; i < rank; i++)
        tensor.shape[i] = i == rank - 1 ? part->rows : i == 0 ? rows : 1;
    return affine_add_saved_tensor(state, part->keys.bias_key, tensor);
}

static affine_status add_quantized_weight(affine_save_state *state, const affine_saved_module *module)
{
    for (int i = 0; i < AFFINE_QUANTIZED_TENSOR_COUNT; i++) {
        const char *key;
        affine_output_tensor tensor;
        AFFINE_TRY(affine_create_saved_string(
            state, affine_make_parameter_key(module->part.name, affine_quantized_tensor_names[i]), &key));
        AFFINE_TRY(affine_make_quantized_tensor(module, i, &tensor) ? affine_add_saved_tensor(state, key, tensor)
                                                                    : affine_delete_saved_key(state, key));
    }
    return AFFINE_OK;
}

bool affine_is_quantization_tensor(const char *key)
{
    static const char *const suffixes[] = {"qweight", "weight_scale", "weight_scale_inv", "weight.absmax", "_blocks"};
    for (size_t i = 0; i < AFFINE_COUNT(suffixes); i++)
        if (affine_ends_with(key, suffixes[i]))
            return true;
    return false;
}

/* Every tensor of the old file under a quantized module must be replaced, and a dense module must not be quantized
 * there: a stale scale would change the weight. */
static affine_status check_old_module(const affine_save_state *state, const affine_saved_module *module)
{
    if (!state->old_file || !module->part.name)
        return AFFINE_OK;
    const affine_key prefix = affine_make_parameter_key(module->part.name, "");
    affine_prefix_iterator iterator = {state->old_file, &prefix, 0, 0};
    for (const affine_tensor_record *tensor; (tensor = affine_get_next_tensor(&iterator));) {
        const affine_text key = affine_get_tensor_key(tensor);
        const char *parameter = key.data + affine_get_key_length(&prefix);
        const bool is_stale = strcmp(parameter, "bias") != 0 && !json_object_get(state->new_keys, key.data);
        if (is_stale && (module->segment || affine_is_quantization_tensor(key.data)))
            return AFFINE_FAIL(AFFINE_ERROR_FILE,
                               "%s has %s, which would not fit the saved layer: save to another path",
                               AFFINE_QUOTED(state->path), affine_quote_text(key).text);
    }
    return AFFINE_OK;
}

affine_status affine_add_module_tensors(affine_save_state *state, const affine_saved_module *module)
{
    AFFINE_TRY(module->segment ? add_quantized_weight(state, module) : add_dense_weight(state, module));
    if (module->part.keys.bias_key)
        AFFINE_TRY(add_bias(state, module));
    return check_old_module(state, module);
}
