/* Sharded models, model directories and the Hugging Face cache. */
#include "checkpoint/files.h"

#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#define INDEX "model.safetensors.index.json"
#define WEIGHT_MAP "'weight_map':{'fc.weight':'one.safetensors','fc.bias':'two.safetensors'}"

static const tensor_spec weight = {"fc.weight", AFFINE_F32, 2, {3, 5}, 1}, bias = {"fc.bias", AFFINE_F32, 1, {3}, 2};
static const tensor_spec stale_weight = {"fc.weight", AFFINE_F32, 2, {3, 5}, 3};
static const tensor_spec stale_bias = {"fc.bias", AFFINE_F32, 1, {3}, 4};

static void assert_loads_layer(const char *path)
{
    affine_checkpoint *checkpoint = open_checkpoint(path);
    affine_linear *layer;
    assert_int_equal(affine_checkpoint_count(checkpoint), 2);
    assert_ok(affine_linear_load(test_context, checkpoint, "fc", NULL, &layer));
    assert_matches_stored(affine_linear_weight(layer), 0, &weight, false);
    assert_matches_stored(affine_linear_bias(layer), 0, &bias, false);
    affine_linear_destroy(layer);
    affine_checkpoint_close(checkpoint);
}

static void test_index_overrides_unlisted_files_and_tensors(void **state)
{
    write_model("model/one.safetensors", weight, stale_bias);
    write_model("model/two.safetensors", stale_weight, bias, {"unlisted", AFFINE_F32, 0, {0}, 0});
    write_model("model/consolidated.safetensors", stale_weight, stale_bias);
    write_json("model/" INDEX, "{'metadata':{'total_size':72}," WEIGHT_MAP "}");
    assert_loads_layer("model");
    assert_loads_layer("model/");
    assert_loads_layer("model/" INDEX);
    assert_int_equal(chdir("model"), 0);
    assert_loads_layer(INDEX);
    assert_loads_layer(".");
    write_json(INDEX, "\xEF\xBB\xBF{\r\n  " WEIGHT_MAP ",\r\n  'metadata': null\r\n}\r\n");
    assert_loads_layer(".");
}

static void test_missing_shard_is_rejected(void **state)
{
    write_model("one.safetensors", weight);
    write_json(INDEX, "{" WEIGHT_MAP "}");
    assert_open_fails(".", "shard \"two.safetensors\": No such file");
    write_text("two.safetensors", "version https://git-lfs.github.com/spec/v1\n");
    assert_open_fails(".", "shard \"two.safetensors\": it is a Git LFS pointer");
    write_model("two.safetensors", weight);
    assert_open_fails(".", "maps \"fc.bias\" to \"two.safetensors\", which does not contain it");

    write_model("partial/model-00001-of-00002.safetensors", weight);
    assert_open_fails("partial", "a shard, but not its index");
}

static void test_corrupt_index_is_rejected(void **state)
{
    static const char *const cases[][2] = {
        {"", "empty"},
        {"{'weight_map':{'fc.weight':'one.safe", "found end of input"},
        {"{'model_type':'bert'}", "no \"weight_map\""},
        {"{'weight_map':[]}", "\"weight_map\": expected an object"},
        {"{'weight_map':{'fc.weight':1}}", "\"fc.weight\": expected a string"},
        {"{'weight_map':{},'weight_map':{}}", "duplicate key"},
        {"{'weight_map':{'fc.weight':'one','fc.weight':'one'}}", "\"fc.weight\": duplicate key"},
        {"{'weight_map':{}} {}", "expected end of input"},
        {"<html>Access to this model is restricted</html>", "HTML"},
        {"\xFF\xFE{", "UTF-16"},
        {"{'weight_map':{'fc.weight':'../model/one'}}", "not a relative path inside"},
        {"{'weight_map':{'fc.weight':'sub/../one'}}", "not a relative path inside"},
        {"{'weight_map':{'fc.weight':'/one'}}", "not a relative path inside"},
        {"{'weight_map':{'fc.weight':'..'}}", "not a relative path inside"},
        {"{'weight_map':{'fc.weight':''}}", "not a relative path inside"},
        {"{'weight_map':{'fc.weight':'one\\u0000x'}}", "shard \"one\\u0000x\": the name is not a relative path inside"},
        {"{'weight_map':{'fc.weight':'sub'}}", "not a regular file"},
    };
    write_model("model/one", weight);
    write_model("model/sub/..two", bias);
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++) {
        write_json("model/" INDEX, cases[i][0]);
        assert_open_fails("model", cases[i][1]);
    }
    write_json("model/" INDEX, "{'weight_map':{'fc.weight':'./one','fc.bias':'sub/..two'}}");
    assert_loads_layer("model");
    assert_int_equal(truncate("model/" INDEX, 250000001), 0);
    assert_open_fails("model", "over the limit of 250000000");
}

static void test_directory_resolves_to_unique_checkpoint(void **state)
{
    write_json("config.json", "{}");
    assert_open_fails(".", "contains no .safetensors file");
    write_text("pytorch_model.bin", "PK\3\4....");
    assert_open_fails(".", "\"pytorch_model.bin\", a torch.save file");
    write_model("adapter_model.safetensors", weight, bias);
    write_text("._adapter_model.safetensors", "a macOS resource fork");
    assert_loads_layer(".");
    write_model("ema.safetensors", stale_weight, stale_bias);
    assert_open_fails(".", "contains 2 checkpoints, so pass the path of one");
    assert_open_fails(".", "\"ema.safetensors\"");
    write_model("model.safetensors", weight, bias);
    write_model("snapshots/step-1/model.safetensors", stale_weight, stale_bias);
    assert_loads_layer(".");
}

static void test_directory_with_index_and_single_file_is_rejected(void **state)
{
    write_model("one.safetensors", weight);
    write_model("two.safetensors", bias);
    write_json(INDEX, "{" WEIGHT_MAP "}");
    write_model("model.safetensors", stale_weight, stale_bias);
    assert_open_fails(".", "\"model.safetensors\", \"" INDEX "\"");
    assert_loads_layer(INDEX);
    assert_int_equal(unlink("one.safetensors"), 0);
    assert_open_fails(".", "\"model.safetensors\", \"" INDEX "\"");
    write_json(INDEX, "{'weight_map':");
    assert_open_fails(".", "\"model.safetensors\", \"" INDEX "\"");

    write_model("model.safetensors", weight);
    write_json(INDEX, "{'weight_map':{'fc.weight':'model.safetensors','fc.bias':'two.safetensors'}}");
    assert_loads_layer(".");

    write_model("unet/one.safetensors", weight);
    write_model("unet/two.safetensors", bias);
    write_json("unet/unet.safetensors.index.json", "{" WEIGHT_MAP "}");
    assert_loads_layer("unet");
    write_model("unet/unet.safetensors", stale_weight, stale_bias);
    assert_open_fails("unet", "\"unet.safetensors\", \"unet.safetensors.index.json\"");
}

static void test_variant_opens_only_without_other_candidates(void **state)
{
    write_model("single/model.non_ema.safetensors", weight, bias);
    write_text("single/training_args.bin", "PK");
    assert_loads_layer("single");
    write_text("single/weights.bin", "PK");
    assert_open_fails("single", "\"weights.bin\"");
    write_text("single/pytorch_model.bin", "PK");
    assert_open_fails("single",
                      "\"model.non_ema.safetensors\", whose weights may differ from those of \"pytorch_model.bin\"");
    assert_loads_layer("single/model.non_ema.safetensors");

    write_model("version/net-1.5.safetensors", weight, bias);
    write_text("version/net-1.5.ckpt", "PK");
    assert_loads_layer("version");
    write_model("version/net-1.safetensors", stale_weight, stale_bias);
    assert_open_fails("version", "2 checkpoints");

    write_model("model.fp16-00001-of-00002.safetensors", weight);
    write_model("model-00002-of-00002.fp16.safetensors", bias);
    write_json("model.safetensors.index.fp16.json",
               "{'weight_map':{'fc.weight':'model.fp16-00001-of-00002.safetensors',"
               "'fc.bias':'model-00002-of-00002.fp16.safetensors'}}");
    assert_loads_layer(".");
    assert_int_equal(rename("model.safetensors.index.fp16.json", "model.safetensors.fp16.index.json"), 0);
    assert_loads_layer(".");
    assert_int_equal(rename("model.safetensors.fp16.index.json", "model.safetensors.index.fp16.json"), 0);
    write_json("model.safetensors.index.bf16.json", "{'weight_map':{}}");
    assert_open_fails(".", "\"model.safetensors.index.bf16.json\", \"model.safetensors.index.fp16.json\"");
    write_model("model.safetensors", weight, bias);
    assert_loads_layer(".");
}

#define REPOSITORY "hub/models--org--name"

static void test_hub_cache_resolves_through_symlinks(void **state)
{
    write_model(REPOSITORY "/blobs/b1", weight);
    write_model(REPOSITORY "/blobs/b2", bias);
    write_json(REPOSITORY "/blobs/b3", "{" WEIGHT_MAP "}");
    write_symlink(REPOSITORY "/snapshots/c0ffee/one.safetensors", "../../blobs/b1");
    write_symlink(REPOSITORY "/snapshots/c0ffee/two.safetensors", "../../blobs/b2");
    write_symlink(REPOSITORY "/snapshots/c0ffee/" INDEX, "../../blobs/b3");
    assert_loads_layer(REPOSITORY "/snapshots/c0ffee/" INDEX);
    assert_loads_layer(REPOSITORY "/snapshots/c0ffee");
    assert_loads_layer(REPOSITORY);
    assert_open_fails("hub", "Hugging Face cache root");

    write_symlink(REPOSITORY "/snapshots/0ld/model.safetensors", "../../blobs/deleted");
    assert_open_fails(REPOSITORY, "2 revisions and there is no refs/main");
    write_text(REPOSITORY "/refs/main", "c0ffee\n");
    assert_loads_layer(REPOSITORY);
    write_text(REPOSITORY "/refs/main", "0ld");
    assert_open_fails(REPOSITORY, "a symbolic link to a file that is missing");
    write_text(REPOSITORY "/refs/main", "../blobs");
    assert_open_fails(REPOSITORY, "refs/main names \"../blobs\", which is not a snapshot");
}

static long long get_process_read_bytes(void)
{
    char line[64] = "";
    FILE *file = fopen("/proc/self/io", "r");
    if (!file)
        return 0;
    const bool has_line = fgets(line, sizeof line, file);
    fclose(file);
    return has_line ? strtoll(line + strlen("rchar:"), NULL, 10) : 0;
}

/* 100 sparse shards of 1 GB, each with a small layer at its end. */
static void test_open_more_shards_than_descriptor_limit(void **state)
{
    enum { SHARD_COUNT = 100 };
    char *index, name[32], header[256];
    size_t size;
    FILE *text = open_memstream(&index, &size);
    for (int i = 0; i < SHARD_COUNT; i++) {
        snprintf(name, sizeof name, "%d.safetensors", i);
        snprintf(header, sizeof header,
                 "{'%d.table':{'dtype':'BF16','shape':[500000,1000],'data_offsets':[0,1000000000]},"
                 "'%d.weight':{'dtype':'F32','shape':[1,1],'data_offsets':[1000000000,1000000004]}}",
                 i, i);
        write_safetensors(name, header, NULL, 1000000000);
        FILE *shard = fopen(name, "ab");
        fwrite(&(float){(float)i}, sizeof(float), 1, shard);
        fclose(shard);
        fprintf(text, "%s'%d.table':'%s','%d.weight':'%s'", i ? "," : "{'weight_map':{", i, name, i, name);
    }
    fputs("}}", text);
    fclose(text);
    write_json(INDEX, index);
    free(index);

    struct rlimit limit;
    assert_int_equal(getrlimit(RLIMIT_NOFILE, &limit), 0);
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){SHARD_COUNT - 10, limit.rlim_max}), 0);
    const long long initial_read_bytes = get_process_read_bytes();
    affine_checkpoint *checkpoint = open_checkpoint(".");
    assert_true(get_process_read_bytes() - initial_read_bytes < 100000);
    assert_int_equal(affine_checkpoint_count(checkpoint), 2 * SHARD_COUNT);
    for (int i = 0; i < SHARD_COUNT; i++) {
        affine_linear *layer;
        snprintf(name, sizeof name, "%d", i);
        assert_ok(affine_linear_load(test_context, checkpoint, name, NULL, &layer));
        assert_values(test_context, affine_linear_weight(layer), (double[]){i}, 0);
        affine_linear_destroy(layer);
    }
    affine_checkpoint_close(checkpoint);
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &limit), 0);
}

static void test_index_over_tensor_limit_is_rejected(void **state)
{
    FILE *index = fopen(INDEX, "w");
    fputs("{\"weight_map\":{", index);
    for (int i = 0; i < 2000000; i++)
        fputs("\"\":\"\",", index);
    fputs("\"last\":\"\"}}", index);
    fclose(index);
    assert_open_fails(".", "\"last\": the index exceeds the limit of 2000000 tensors");
}

TEST_MAIN(temp_directory_test(test_index_overrides_unlisted_files_and_tensors),
          temp_directory_test(test_missing_shard_is_rejected), temp_directory_test(test_corrupt_index_is_rejected),
          temp_directory_test(test_directory_resolves_to_unique_checkpoint),
          temp_directory_test(test_directory_with_index_and_single_file_is_rejected),
          temp_directory_test(test_variant_opens_only_without_other_candidates),
          temp_directory_test(test_hub_cache_resolves_through_symlinks),
          temp_directory_test(test_open_more_shards_than_descriptor_limit),
          temp_directory_test(test_index_over_tensor_limit_is_rejected))
