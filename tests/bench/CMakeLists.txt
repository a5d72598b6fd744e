set(bench ${PROJECT_SOURCE_DIR}/bench)
affine_add_test(verify CPU SOURCES
  ${bench}/case.c ${bench}/gemm.c ${bench}/samples.c ${bench}/weight_types.c ${bench}/driver/verify.c)
target_include_directories(test_verify PRIVATE ${bench})

# affine_add_bench_tests(SCRIPT SCENARIO...): tests that need no GPU.
function(affine_add_bench_tests script)
  foreach(scenario ${ARGN})
    add_test(NAME bench.${scenario}
      COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/${script} $<TARGET_FILE:affine-bench> ${scenario})
    set_tests_properties(bench.${scenario} PROPERTIES LABELS "bench;cpu" SKIP_RETURN_CODE 77)
  endforeach()
endfunction()

affine_add_bench_tests(bench.sh cases quantized ggml faults missing_library checkpoint usage_errors pytorch plot)
affine_add_bench_tests(gpu_results.sh manual_is_current publish)
if(AFFINE_WITH_CUDA)
  affine_add_bench_tests(gpu_results.sh replay replay_invalid_files recorded_heuristics)
  affine_add_gpu_test(bench ${CMAKE_CURRENT_SOURCE_DIR}/bench.sh $<TARGET_FILE:affine-bench> gpu)
endif()
if(TARGET affine-bench-cublaslt)
  affine_add_gpu_test(bench.cublaslt ${CMAKE_CURRENT_SOURCE_DIR}/bench.sh $<TARGET_FILE:affine-bench> cublaslt)
endif()
# Without the label gpu, since gpu-check runs the tests that have it.
if(TARGET affine-bench-cublaslt AND AFFINE_GPU_LAUNCHER)
  add_test(NAME bench.gpu_check
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/gpu_results.sh $<TARGET_FILE:affine-bench> gpu_check ${AFFINE_GPU_LAUNCHER})
  set_tests_properties(bench.gpu_check PROPERTIES LABELS bench)
endif()
