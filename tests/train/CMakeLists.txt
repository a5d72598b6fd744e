affine_add_test(class_targets CPU CUDA)
affine_add_test(fine_tuning CPU CUDA SOURCES run.c)
affine_add_test(resume CPU CUDA SOURCES run.c $<TARGET_OBJECTS:affine_test_files>)
