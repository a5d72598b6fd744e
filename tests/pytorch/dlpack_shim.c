/* <affine/dlpack.h> has only inline functions. This exports wrappers that ctypes can call. */
#include <affine/dlpack.h>

#include <stdlib.h>

affine_status shim_import(affine_context *context, const DLManagedTensor *source, affine_tensor *view);
affine_status shim_export(const affine_tensor *tensor, DLManagedTensor **exported);

affine_status shim_import(affine_context *context, const DLManagedTensor *source, affine_tensor *view)
{
    return affine_tensor_from_dlpack(context, &source->dl_tensor, view);
}

typedef struct {
    DLManagedTensor managed;
    affine_dlpack descriptor;
} export_record;

static void delete_export_record(DLManagedTensor *managed)
{
    free(managed);
}

affine_status shim_export(const affine_tensor *tensor, DLManagedTensor **exported)
{
    export_record *record = malloc(sizeof *record);
    const affine_status status = affine_tensor_to_dlpack(tensor, record ? &record->descriptor : NULL);
    if (!record || status != AFFINE_OK) {
        free(record);
        return status;
    }
    record->managed = (DLManagedTensor){.dl_tensor = record->descriptor.tensor, .deleter = delete_export_record};
    *exported = &record->managed;
    return AFFINE_OK;
}
