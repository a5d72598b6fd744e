/* Saving records a layer's source in the file's metadata, as "affine:FIELD:NAME", so that loading needs no options. */
#ifndef AFFINE_CHECKPOINT_LAYER_SOURCE_H
#define AFFINE_CHECKPOINT_LAYER_SOURCE_H

#include "checkpoint/checkpoint.h"
#include "source_keys.h"

#define AFFINE_METADATA_PREFIX "affine:"

/* Returns the metadata key of fields[field_index] for the layer `name`. */
affine_key affine_make_metadata_key(affine_text name, int field_index);
/* Fills checkpoint->layer_metadata. */
affine_status affine_collect_layer_metadata(affine_checkpoint *checkpoint);
/* Returns what the metadata records for the layer `name`. The checkpoint owns the strings. */
affine_layer_source affine_get_recorded_source(const affine_checkpoint *checkpoint, affine_text name);

/* An absent key is NULL, and equals no other. */
static inline bool affine_is_same_key(const char *a, const char *b)
{
    return a && b && strcmp(a, b) == 0;
}

#endif
