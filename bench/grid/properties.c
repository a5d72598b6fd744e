#include "grid/properties.h"

/* Every field that a CUDA heuristic may read. */
#define FOR_EACH_PROPERTY(X)                                                                                           \
    X(processor_count) X(architecture) X(compute_capability) X(features) X(shared_memory_bytes) X(l2_bytes)

json_t *bench_pack_properties(const affine_device_properties *properties)
{
    json_t *object = json_object();
#define PACK(name) json_object_set_new(object, #name, json_integer(properties->name));
    FOR_EACH_PROPERTY(PACK)
    return object;
}

affine_status bench_unpack_properties(const json_t *object, affine_device_properties *properties)
{
    *properties = (affine_device_properties){0};
#define UNPACK(name)                                                                                                   \
    if (!json_is_integer(json_object_get(object, #name)))                                                              \
        return AFFINE_FAIL(AFFINE_ERROR_FILE, "\"properties\" has no integer \"%s\"", #name);                          \
    properties->name = (__typeof__(properties->name))json_integer_value(json_object_get(object, #name));
    FOR_EACH_PROPERTY(UNPACK)
    return AFFINE_OK;
}
