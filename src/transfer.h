/* Host-device matrix transfers, with dtype conversion through a staging buffer. Host memory may be unaligned.
 * The functions are synchronous and require the device guard. */
#ifndef AFFINE_TRANSFER_H
#define AFFINE_TRANSFER_H

#include "context.h"

/* With `transpose`, host_matrix is [device_matrix.columns, device_matrix.rows]. */
affine_status affine_upload(affine_context *context, affine_matrix device_matrix, affine_matrix host_matrix,
                            bool transpose);
/* As affine_upload, converting on `executor`. With a one-thread executor and a device that has host memory, many
 * threads may call it at once. */
affine_status affine_upload_with_executor(affine_device_state *device, const affine_executor *executor,
                                          affine_matrix device_matrix, affine_matrix host_matrix, bool transpose);
affine_status affine_download(affine_context *context, affine_matrix host_matrix, affine_matrix device_matrix);

#endif
