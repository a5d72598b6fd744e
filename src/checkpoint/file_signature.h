/* Detects file formats that are commonly mistaken for a checkpoint, so that the error can name the format. */
#ifndef AFFINE_CHECKPOINT_FILE_SIGNATURE_H
#define AFFINE_CHECKPOINT_FILE_SIGNATURE_H

#include "core/base.h"

/* Fails with AFFINE_ERROR_FILE if the file is empty or starts with the signature of another format. */
affine_status affine_check_file_signature(int descriptor);

#endif
