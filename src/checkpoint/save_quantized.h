/* Maps quantized modules onto the tensors of the compressed-tensors library, without loss. */
#ifndef AFFINE_CHECKPOINT_SAVE_QUANTIZED_H
#define AFFINE_CHECKPOINT_SAVE_QUANTIZED_H

#include "checkpoint/write.h"
#include "segments.h"
#include "source_keys.h"

typedef enum { AFFINE_SAVED_INTEGER, AFFINE_SAVED_FP8, AFFINE_SAVED_MXFP4, AFFINE_SAVED_NVFP4 } affine_saved_format;

/* What config.json says about a module. */
typedef struct {
    affine_saved_format format;
    int bits;
    int64_t group_size; /* 0 for one scale per row */
    bool has_zero_points;
} affine_saved_scheme;

typedef struct {
    const affine_linear *layer;
    affine_source_part part;
    const affine_weight_segment *segment; /* NULL if the module is dense */
    affine_saved_scheme scheme;
} affine_saved_module;

/* Sets module->scheme. Fails, naming the format, if compressed-tensors cannot hold the module's values. */
affine_status affine_select_saved_scheme(affine_saved_module *module);

enum { AFFINE_QUANTIZED_TENSOR_COUNT = 6 };
/* The parameter names that a module may have beside "bias". */
extern const char *const affine_quantized_tensor_names[AFFINE_QUANTIZED_TENSOR_COUNT];

/* Describes the tensor affine_quantized_tensor_names[index], or returns false if the module has none. The module must
 * outlive the description. */
bool affine_make_quantized_tensor(const affine_saved_module *module, int index, affine_output_tensor *tensor);

#endif
