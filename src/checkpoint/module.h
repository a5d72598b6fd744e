/* Finds the modules of a checkpoint that make up a layer. */
#ifndef AFFINE_CHECKPOINT_MODULE_H
#define AFFINE_CHECKPOINT_MODULE_H

#include "checkpoint/formats/format.h"
#include "checkpoint/layer_source.h"
#include "tensor.h"

/* One nn.Linear in a file, or one stack of experts. */
typedef struct {
    const char *name;                   /* NULL if it has none */
    affine_module_source keys;          /* of the tensors below */
    const affine_tensor_record *weight; /* the codes, if it is quantized */
    const affine_tensor_record *bias;   /* or NULL */
    affine_stored_weight quantized;     /* its format is NULL for a dense weight */
    int64_t matrix_count;               /* of stacked experts, or 0 */
    int64_t in_features, out_features;
} affine_module;

/* Finds the tensors that `keys` names, and those of `name` in place of any NULL key. An empty bias_key omits the bias.
 * The module borrows `name`, which may be NULL if there is a weight_key. */
affine_status affine_find_module(const affine_checkpoint *checkpoint, const char *name, affine_module_source keys,
                                 bool is_stacked, affine_module *module);

/* The arguments for "%s is %s". A quantized weight's shape is the logical one. */
#define AFFINE_DESCRIBE_MODULE(module) AFFINE_QUOTED_KEY((module)->weight), affine_format_module_shape(module).text
affine_shape_text affine_format_module_shape(const affine_module *module);

#endif
