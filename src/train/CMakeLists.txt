target_sources(affine_objects PRIVATE layer_passes.c loss.c optimizer.c options.c parameters.c state_file.c trainer.c)
