#include "checkpoint/file_signature.h"

#include <string.h>
#include <unistd.h>

#define SIGNATURE(bytes) bytes, sizeof(bytes) - 1

static const struct {
    const char *bytes;
    size_t length;
    const char *description;
} signatures[] = {
    {SIGNATURE("version https://git-lfs"), "a Git LFS pointer, not the file itself: run `git lfs pull`"},
    {SIGNATURE("<"), "an HTML or XML page, probably from a failed download: download the file again"},
    {SIGNATURE("PK\3\4"), "a zip archive, as torch.save writes: convert it with safetensors.torch.save_file"},
    {SIGNATURE("\x80\2"), "a pickle, as old torch.save wrote: convert it with safetensors.torch.save_file"},
    {SIGNATURE("GGUF"), "a GGUF file, not safetensors"},
    {SIGNATURE("\x89HDF"), "an HDF5 file, not safetensors"},
    {SIGNATURE("\x93NUMPY"), "a NumPy array, not safetensors"},
    {SIGNATURE("\x1F\x8B"), "compressed with gzip: decompress it"},
    {SIGNATURE("\xFF\xFE"), "UTF-16 text: save it as UTF-8"},
    {SIGNATURE("\xFE\xFF"), "UTF-16 text: save it as UTF-8"},
    {SIGNATURE("\0\0\0\0\0\0\0\0"), "zero-filled at the start, possibly an incomplete download"},
};

affine_status affine_check_file_signature(int descriptor)
{
    char prefix[64] = "";
    const ssize_t prefix_bytes = pread(descriptor, prefix, sizeof prefix - 1, 0);
    if (prefix_bytes == 0)
        return AFFINE_FAIL(AFFINE_ERROR_FILE, "the file is empty");
    const ssize_t whitespace_bytes = (ssize_t)strspn(prefix, " \t\r\n");
    for (size_t i = 0; i < AFFINE_COUNT(signatures); i++)
        if (prefix_bytes - whitespace_bytes >= (ssize_t)signatures[i].length &&
            memcmp(prefix + whitespace_bytes, signatures[i].bytes, signatures[i].length) == 0)
            return AFFINE_FAIL(AFFINE_ERROR_FILE, "it is %s", signatures[i].description);
    return AFFINE_OK;
}
