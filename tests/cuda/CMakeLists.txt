affine_add_test(heuristics CPU)
affine_add_test(streams CUDA)
affine_add_test(counters CUDA)
set_tests_properties(cuda.counters PROPERTIES SKIP_RETURN_CODE 77) # on a real GPU too
affine_add_test(without_cublas CUDA)
target_link_options(test_without_cublas PRIVATE LINKER:--wrap=dlopen)
affine_add_test(gemm CUDA)
affine_add_test(gemm_counters CUDA)
set_tests_properties(cuda.gemm_counters PROPERTIES SKIP_RETURN_CODE 77) # on a real GPU too
affine_add_test(gemm_f32 CUDA)
affine_add_test(gemm_heuristics CPU)
affine_add_test(skinny CUDA)
affine_add_test(skinny_counters CUDA)
set_tests_properties(cuda.skinny_counters PROPERTIES SKIP_RETURN_CODE 77) # on a real GPU too
affine_add_test(skinny_staged CUDA)
affine_add_test(tf32x3 CUDA)
affine_add_test(quantized_gemm CUDA)
affine_add_test(ragged_gemm CUDA)
affine_add_test(unfused CUDA)
