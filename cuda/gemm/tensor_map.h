/* TMA tensor maps for the GEMM inputs: boxes of 64 rows x 64 elements of K (8 KB), with the 128-byte swizzle.
 *
 * Coordinates are (stored column, stored row, gate half, group). A box of a gated w holds 32 rows from each half, as a
 * fragment does. Out-of-bounds elements read as zero. */
#ifndef AFFINE_CUDA_GEMM_TENSOR_MAP_H
#define AFFINE_CUDA_GEMM_TENSOR_MAP_H

#include "cuda/gemm/gemm.h"

#include <cudaTypedefs.h>

AFFINE_BEGIN_C

enum { AFFINE_TMA_BOX = AFFINE_FRAGMENT_N };

typedef PFN_cuTensorMapEncodeTiled_v12000 affine_map_encoder;

/* Gets the driver entry point through the runtime, so that the library does not link libcuda. */
affine_status affine_find_tensor_map_encoder(affine_map_encoder *encoder);

/* Whether the input's strides are within the tensor map limits. */
bool affine_tensor_map_supports(const affine_problem *problem, const affine_gemm *gemm, affine_input_id input_id);

/* Host-only computation. The map contains the operand's pointer, so each call encodes its own. */
affine_status affine_encode_tensor_map(affine_map_encoder encoder, const affine_problem *problem,
                                       const affine_operands *operands, const affine_gemm *gemm,
                                       affine_input_id input_id, CUtensorMap *map);

/* The same two functions for a row-major 16-bit x alone, with boxes of `box_rows`. */
bool affine_x_tensor_map_supports(const affine_problem *problem);
affine_status affine_encode_x_tensor_map(affine_map_encoder encoder, const affine_problem *problem, const void *x,
                                         unsigned box_rows, CUtensorMap *map);

AFFINE_END_C
#endif
