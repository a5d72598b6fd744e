affine_add_test(kernels CPU CUDA)
affine_add_test(planner CPU)
affine_add_test(tuner CPU CUDA)
affine_add_test(tuner_choices CPU)
