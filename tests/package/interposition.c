/* Defines functions with the names of jansson's, public and internal. affine must link, and must not call them. */
#include <affine/affine.h>

#include <stdlib.h>

#define DEFINE_ABORTING_FUNCTION(name)                                                                                 \
    void name(void)                                                                                                    \
    {                                                                                                                  \
        abort();                                                                                                       \
    }

DEFINE_ABORTING_FUNCTION(json_delete)
DEFINE_ABORTING_FUNCTION(json_dumpb)
DEFINE_ABORTING_FUNCTION(json_object)
DEFINE_ABORTING_FUNCTION(json_pack)
DEFINE_ABORTING_FUNCTION(json_string)
DEFINE_ABORTING_FUNCTION(hashtable_init)
DEFINE_ABORTING_FUNCTION(utf8_check_string)

int main(void)
{
    const affine_context_options options = {.device = AFFINE_DEVICE_CPU, .tuning_file = "interposition.json"};
    affine_context *context;
    affine_linear *layer;
    return affine_context_create(&options, &context) ||
           affine_linear_create(context, &(affine_linear_options){.in_features = 3, .out_features = 2}, &layer) ||
           affine_checkpoint_save(context, "interposition.safetensors", 1, (const char *[]){"fc"}, &layer);
}
