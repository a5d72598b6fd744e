/* Saving and loading a trainer. */
#include "checkpoint/files.h"
#include "train/run.h"

#include <unistd.h>

static const affine_trainer_options adamw = {AFFINE_OPTIMIZER_ADAMW, 0.01, 0.1, .max_gradient_norm = 0.05};
static const affine_trainer_options sgd = {AFFINE_OPTIMIZER_SGD, 0.1, .momentum = 0.9};

/* A step has three phases: two batches, then the update. The first weight is unfrozen after the first step, and the
 * learning rate changes. */
static void run_phases(const training_run *run, int begin, int end)
{
    for (int phase = begin; phase < end; phase++) {
        if (phase == 0 || phase == 3)
            assert_ok(affine_trainer_set_frozen(run->trainer, get_parameter(run, 0), phase == 0));
        if (phase == 3)
            assert_ok(affine_trainer_set_learning_rate(test_context, run->trainer, 0.1 / 3));
        if (phase % 3 == 2)
            assert_ok(affine_trainer_step(test_context, run->trainer));
        else
            compute_gradients(run, phase % 3, phase % 3 == 1);
    }
}

static void assert_state_equals_file(const training_run *run, const char *expected_path)
{
    assert_ok(affine_trainer_save(test_context, run->trainer, "actual.safetensors"));
    size_t actual_size, expected_size;
    char *actual = read_bytes("actual.safetensors", &actual_size),
         *expected = read_bytes(expected_path, &expected_size);
    assert_int_equal(actual_size, expected_size);
    assert_memory_equal(actual, expected, actual_size);
    free(actual);
    free(expected);
}

static void check_resume(run_config config, affine_trainer_options options, int interruption)
{
    training_run unbroken = create_run(config, options), resumed = create_run(config, options);
    run_phases(&unbroken, 0, interruption);
    assert_ok(affine_trainer_save(test_context, unbroken.trainer, "state.safetensors"));
    run_phases(&unbroken, interruption, 12);
    assert_ok(affine_trainer_save(test_context, unbroken.trainer, "final.safetensors"));

    assert_ok(affine_trainer_load(test_context, resumed.trainer, "state.safetensors"));
    run_phases(&resumed, interruption, 12);
    assert_tensors_close(get_parameter(&resumed, 0), get_parameter(&unbroken, 0), 0);
    assert_state_equals_file(&resumed, "final.safetensors");
    affine_checkpoint *checkpoint = open_checkpoint("final.safetensors");
    assert_string_equal(affine_checkpoint_get_string(checkpoint, "step"), "4");
    affine_checkpoint_close(checkpoint);
    destroy_run(&unbroken);
    destroy_run(&resumed);
}

static void test_resumed_run_has_the_same_bits(void **state)
{
    check_resume((run_config){.dtype = AFFINE_BF16}, adamw, 6);
    check_resume((run_config){.dtype = AFFINE_F16, .gated = true, .format = AFFINE_WEIGHT_INT4, .has_adapter = true},
                 adamw, 7); /* between two batches */
    check_resume((run_config){.dtype = AFFINE_F32, .gated = true}, sgd, 6);
    check_resume((run_config){.dtype = AFFINE_F64}, adamw, 8);
}

static void save_new_run(run_config config, affine_trainer_options options, bool is_weight_frozen)
{
    training_run run = create_run(config, options);
    assert_ok(affine_trainer_set_frozen(run.trainer, get_parameter(&run, 4), is_weight_frozen));
    assert_ok(affine_trainer_save(test_context, run.trainer, "other.safetensors"));
    destroy_run(&run);
}

static void assert_load_refused(const training_run *run, const char *expected_message)
{
    assert_error(affine_trainer_load(test_context, run->trainer, "other.safetensors"), AFFINE_ERROR_FILE,
                 expected_message);
    assert_state_equals_file(run, "before.safetensors");
}

static void test_mismatched_file_changes_nothing(void **state)
{
    const run_config config = {.dtype = AFFINE_BF16};
    training_run run = create_run(config, adamw);
    run_phases(&run, 0, 6);
    assert_ok(affine_trainer_save(test_context, run.trainer, "before.safetensors"));
    assert_load_refused(&run, "No such file");
    assert_ok(save_layer("other.safetensors", "0", run.network.layers[0]));
    assert_load_refused(&run, "affine_trainer_save did not write it");
    save_new_run(config, sgd, false);
    assert_load_refused(&run, "the optimizer is \"SGD\", but the trainer's is AdamW");
    save_new_run((run_config){.dtype = AFFINE_F16}, adamw, false);
    assert_load_refused(&run, "\"0.weight\" is \"F16\" [64, 24], but the trainer's is BF16 [64, 24]");
    save_new_run((run_config){.dtype = AFFINE_BF16, .gated = true}, adamw, false);
    assert_load_refused(&run, "\"1.weight\" is \"BF16\" [34, 64], but the trainer's is BF16 [17, 64]");
    save_new_run(config, adamw, true);
    assert_load_refused(&run, "has no tensor \"2.weight\"");
    assert_int_equal(truncate("other.safetensors", 20000), 0);
    assert_load_refused(&run, "truncated");
    write_safetensors("other.safetensors", "{'__metadata__':{'optimizer':'AdamW','learning_rate':'1','step':'-1'}}", "",
                      0);
    assert_load_refused(&run, "step is -1");
    write_safetensors("other.safetensors", "{'__metadata__':{'optimizer':'AdamW','learning_rate':'nan'}}", "", 0);
    assert_load_refused(&run, "learning_rate is nan");

    assert_ok(affine_trainer_set_frozen(run.trainer, get_parameter(&run, 4), true));
    assert_ok(affine_trainer_save(test_context, run.trainer, "before.safetensors"));
    save_new_run(config, adamw, false);
    assert_load_refused(&run, "has the tensor \"2.weight\", which the trainer lacks");
    destroy_run(&run);
}

TEST_MAIN(temp_directory_test(test_resumed_run_has_the_same_bits),
          temp_directory_test(test_mismatched_file_changes_nothing))
