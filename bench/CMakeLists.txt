set(core ${PROJECT_SOURCE_DIR}/src/core)

# Shared by the driver and all workers. The dtype helpers are compiled in because the library does not export them.
add_library(affine_bench_worker OBJECT
  case.c protocol.c samples.c weight_types.c worker/host.c worker/serve.c ${core}/activation.c ${core}/dtype.c)
affine_set_options(affine_bench_worker)
target_include_directories(affine_bench_worker PUBLIC . ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(affine_bench_worker PUBLIC Jansson::Jansson m)

add_executable(affine-bench
  gemm.c driver/layers.c driver/main.c driver/measure.c driver/options.c driver/process.c driver/verify.c
  driver/random_checkpoint.c driver/report.c driver/suites.c driver/summary.c
  worker/builtin.c worker/ceilings_cpu.c worker/library.c
  ${PROJECT_SOURCE_DIR}/src/io/atomic_file.c
  ${PROJECT_SOURCE_DIR}/src/reference/backend.c ${PROJECT_SOURCE_DIR}/src/reference/reference.c
  ${PROJECT_SOURCE_DIR}/src/reference/dot_product.c ${PROJECT_SOURCE_DIR}/src/reference/quantized_weight.c
  ${PROJECT_SOURCE_DIR}/src/core/quantized.c)
affine_set_options(affine-bench)
target_compile_definitions(affine-bench PRIVATE AFFINE_WITH_CUDA=$<BOOL:${AFFINE_WITH_CUDA}>)
target_link_libraries(affine-bench PRIVATE affine_bench_worker affine::affine OpenMP::OpenMP_C)
set_source_files_properties(worker/ceilings_cpu.c PROPERTIES COMPILE_OPTIONS "-O2;-ffp-contract=fast")
if(AFFINE_WITH_CUDA)
  add_library(affine_bench_gpu OBJECT worker/gpu.c worker/gpu_kernels.cu)
  affine_set_options(affine_bench_gpu)
  target_link_libraries(affine_bench_gpu PUBLIC affine_bench_worker ${AFFINE_CUDA_RUNTIME})
  target_sources(affine-bench PRIVATE worker/ceilings_gpu.c)
  target_link_libraries(affine-bench PRIVATE affine_bench_gpu ${CMAKE_DL_LIBS})
  set_target_properties(affine-bench PROPERTIES BUILD_RPATH ${CUDAToolkit_LIBRARY_DIR}) # for dlopen of cuBLASLt
endif()
file(RELATIVE_PATH to_library ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(affine-bench PROPERTIES
  LINKER_LANGUAGE C INSTALL_RPATH "$ORIGIN/${to_library}" INSTALL_RPATH_USE_LINK_PATH ON)
if(AFFINE_INSTALL)
  install(TARGETS affine-bench)
endif()

# affine-bench looks for these scripts in its own directory.
function(affine_add_bench_script name source)
  set(output_directory ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
  if(NOT output_directory)
    set(output_directory ${CMAKE_CURRENT_BINARY_DIR})
  endif()
  configure_file(${source} ${output_directory}/affine-bench-${name} COPYONLY)
  if(AFFINE_INSTALL)
    install(PROGRAMS ${source} TYPE BIN RENAME affine-bench-${name})
  endif()
endfunction()

affine_add_bench_script(plot plot.py)
affine_add_bench_script(pytorch peers/pytorch.py)

# affine_add_bench_contender(NAME SOURCE...). A contender's program does not link affine, so it loads only its own
# OpenMP runtime, and affine-bench starts whether or not the contender's library is installed.
function(affine_add_bench_contender name)
  add_executable(affine-bench-${name} ${ARGN} ${core}/error.c)
  affine_set_options(affine-bench-${name})
  target_link_libraries(affine-bench-${name} PRIVATE affine_bench_worker)
  set_target_properties(affine-bench-${name} PROPERTIES LINKER_LANGUAGE C INSTALL_RPATH_USE_LINK_PATH ON)
  add_dependencies(affine-bench affine-bench-${name})
  if(AFFINE_INSTALL)
    install(TARGETS affine-bench-${name})
  endif()
endfunction()

if(AFFINE_WITH_CUDA AND TARGET CUDA::cublasLt)
  affine_add_bench_contender(cublaslt
    cublaslt/elementwise.cu cublaslt/main.c cublaslt/matmul.c cublaslt/relu_nan.c cublaslt/steps.c)
  target_link_libraries(affine-bench-cublaslt PRIVATE affine_bench_gpu CUDA::cublasLt)
endif()

# A CPU library's contender, if the library is found and its header has NEEDS.
function(affine_add_bench_peer name)
  cmake_parse_arguments(PARSE_ARGV 1 peer "" "SOURCE;HEADER;NEEDS;DEFINE" LIBRARY)
  find_path(AFFINE_${name}_INCLUDE_DIR ${peer_HEADER} PATH_SUFFIXES ${name} ${name}-pthread)
  find_library(AFFINE_${name}_LIBRARY NAMES ${peer_LIBRARY})
  mark_as_advanced(AFFINE_${name}_INCLUDE_DIR AFFINE_${name}_LIBRARY)
  set(header ${AFFINE_${name}_INCLUDE_DIR}/${peer_HEADER})
  if(AFFINE_${name}_LIBRARY AND EXISTS ${header})
    file(STRINGS ${header} recent REGEX ${peer_NEEDS})
  endif()
  if(NOT recent)
    message(STATUS "affine-bench: without ${name} (add a recent one to CMAKE_PREFIX_PATH)")
    return()
  endif()
  message(STATUS "affine-bench: with ${name} (${AFFINE_${name}_LIBRARY})")
  affine_add_bench_contender(${name} ${peer_SOURCE})
  target_compile_definitions(affine-bench-${name} PRIVATE ${peer_DEFINE})
  target_compile_options(affine-bench-${name} PRIVATE -O3)
  target_include_directories(affine-bench-${name} SYSTEM PRIVATE ${AFFINE_${name}_INCLUDE_DIR})
  target_link_libraries(affine-bench-${name} PRIVATE ${AFFINE_${name}_LIBRARY})
endfunction()

affine_add_bench_peer(onednn SOURCE peers/onednn.c LIBRARY dnnl
  HEADER oneapi/dnnl/dnnl.h NEEDS dnnl_matmul_primitive_desc_create)
affine_add_bench_peer(openblas SOURCE peers/blas.c LIBRARY openblas HEADER openblas_config.h NEEDS OPENBLAS_VERSION)
affine_add_bench_peer(mkl SOURCE peers/blas.c DEFINE BENCH_MKL LIBRARY mkl_rt libmkl_rt.so.3 libmkl_rt.so.2
  HEADER mkl_cblas.h NEEDS cblas_sgemm_pack)
affine_add_bench_peer(ggml SOURCE peers/ggml.c LIBRARY ggml-cpu HEADER ggml-cpu.h NEEDS ggml_backend_cpu_reg)
if(TARGET affine-bench-ggml)
  find_library(AFFINE_ggml_base_LIBRARY ggml-base REQUIRED)
  mark_as_advanced(AFFINE_ggml_base_LIBRARY)
  target_link_libraries(affine-bench-ggml PRIVATE ${AFFINE_ggml_base_LIBRARY})
endif()

# A development tool, which is not installed: it reads the kernel table and the heuristics.
if(AFFINE_WITH_CUDA)
  add_executable(affine-grid
    case.c gemm.c protocol.c weight_types.c
    grid/main.c grid/measure.c grid/problems.c grid/properties.c grid/replay.c)
  affine_set_options(affine-grid)
  target_include_directories(affine-grid PRIVATE .)
  target_link_libraries(affine-grid PRIVATE affine_objects Jansson::Jansson)
  set_target_properties(affine-grid PROPERTIES LINKER_LANGUAGE C)
endif()
