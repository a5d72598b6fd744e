/* Tensors that belong to the model but not to the opened checkpoint: those of the other shards when one shard is
 * opened, those that an index omits, and an adapter's. Loading consults their keys, so that it never silently omits
 * a bias or a scale that lies there. A further file that is missing or corrupt is skipped. */
#ifndef AFFINE_CHECKPOINT_UNLISTED_TENSORS_H
#define AFFINE_CHECKPOINT_UNLISTED_TENSORS_H

#include "checkpoint/checkpoint.h"

/* If the file at `path` is a shard, adds the keys of its index, or without an index the other shards of its series. */
affine_status affine_add_other_shards(affine_checkpoint *checkpoint, const char *path);
/* If `path` is STEM-I-of-N.safetensors and fewer than N shards are open, adds the other files of that series. */
affine_status affine_add_shard_series(affine_checkpoint *checkpoint, const char *path);
/* Adds the PEFT adapter beside `path`, which transformers would apply to the model. */
affine_status affine_add_adapter_file(affine_checkpoint *checkpoint, const char *path);
/* Fills checkpoint->unlisted_tensors. Call it after the functions above. */
affine_status affine_collect_unlisted_tensors(affine_checkpoint *checkpoint);

#endif
