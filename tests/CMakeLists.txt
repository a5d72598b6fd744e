find_path(Cmocka_INCLUDE_DIR cmocka.h)
find_library(Cmocka_LIBRARY cmocka)
if(NOT Cmocka_INCLUDE_DIR OR NOT Cmocka_LIBRARY)
  message(FATAL_ERROR "The tests need cmocka (libcmocka-dev on Debian and Ubuntu), or set BUILD_TESTING=OFF.")
endif()

add_library(affine_test_support STATIC
  support/gemm_case.c support/network.c support/test.c $<TARGET_OBJECTS:affine_objects>)
affine_set_options(affine_test_support)
set_target_properties(affine_test_support PROPERTIES LINKER_LANGUAGE C)
target_include_directories(affine_test_support PUBLIC .)
target_include_directories(affine_test_support SYSTEM PUBLIC ${Cmocka_INCLUDE_DIR})
target_link_libraries(affine_test_support PUBLIC affine_objects ${Cmocka_LIBRARY})

# The GPU simulator needs this patch for CUDA's user objects. Other launchers ignore the variable.
if(AFFINE_GPU_LAUNCHER AND EXISTS ${PROJECT_SOURCE_DIR}/.ci/gpusim.patch)
  file(CONFIGURE OUTPUT environment.cmake CONTENT "set(ENV{GPUSIM_PATCH} [[${PROJECT_SOURCE_DIR}/.ci/gpusim.patch]])\n")
  set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES ${CMAKE_CURRENT_BINARY_DIR}/environment.cmake)
endif()

# Registers `command...` as a test that needs a GPU: skipped without one, unless AFFINE_GPU_LAUNCHER provides it.
function(affine_add_gpu_test name)
  add_test(NAME cuda.${name} COMMAND ${AFFINE_GPU_LAUNCHER} ${ARGN})
  set_tests_properties(cuda.${name} PROPERTIES LABELS gpu)
  if(NOT AFFINE_GPU_LAUNCHER)
    set_tests_properties(cuda.${name} PROPERTIES SKIP_RETURN_CODE 77)
  endif()
endfunction()

# affine_add_test(NAME [CPU] [CUDA] [SOURCES more.c...]) builds test_NAME.c, and runs it on each listed device.
function(affine_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "CPU;CUDA" "" SOURCES)
  add_executable(test_${name} test_${name}.c ${test_SOURCES})
  affine_set_options(test_${name})
  target_compile_options(test_${name} PRIVATE $<$<COMPILE_LANGUAGE:C>:-Wno-unused-parameter>) # cmocka's state
  set_target_properties(test_${name} PROPERTIES LINKER_LANGUAGE C)
  target_link_libraries(test_${name} PRIVATE affine_test_support)
  if(test_CPU)
    add_test(NAME cpu.${name} COMMAND test_${name} cpu)
    set_tests_properties(cpu.${name} PROPERTIES LABELS cpu)
  endif()
  if(test_CUDA)
    affine_add_gpu_test(${name} $<TARGET_FILE:test_${name}> cuda)
  endif()
endfunction()

find_path(DLPack_INCLUDE_DIR dlpack/dlpack.h)

# affine_add_example_test(NAME PATTERN COMMAND...): the command succeeds, and prints PATTERN.
function(affine_add_example_test name pattern)
  add_test(NAME example.${name} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/expect.sh ${pattern} ${ARGN})
  set_tests_properties(example.${name} PROPERTIES LABELS example)
endfunction()

if(AFFINE_BUILD_TOOLS)
  affine_add_example_test(flatten "which matches" ${AFFINE_GPU_LAUNCHER} $<TARGET_FILE:example_flatten>)
  affine_add_example_test(cifar10 "rejected: x is .49152. but the layer expects 196608" $<TARGET_FILE:example_cifar10>)
  string(REPEAT "x" 245840 eighty_images)
  file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/eighty_images.bin ${eighty_images})
  affine_add_example_test(cifar10_file ".16, 3072. -> .16, 10."
    ${AFFINE_GPU_LAUNCHER} $<TARGET_FILE:example_cifar10> eighty_images.bin)
  if(AFFINE_WITH_CUDA)
    affine_add_gpu_test(example.cuda_graph $<TARGET_FILE:example_cuda_graph>)
  endif()
  if(TARGET example_fashion_mnist AND EXISTS /usr/share/datasets/fashion-mnist)
    affine_add_example_test(fashion_mnist "epoch 8 of 8: .* test accuracy (8[7-9]|9[0-9])[.]"
      $<TARGET_FILE:example_fashion_mnist>)
  endif()
endif()

add_subdirectory(api)
add_subdirectory(checkpoint)
add_subdirectory(cpu)
add_subdirectory(dispatch)
if(AFFINE_WITH_CUDA)
  add_subdirectory(cuda)
endif()
if(AFFINE_BUILD_TOOLS)
  add_subdirectory(bench)
endif()
option(AFFINE_TEST_PYTORCH "Compare with PyTorch, using the Python that Python3_EXECUTABLE names" OFF)
if(AFFINE_TEST_PYTORCH)
  add_subdirectory(pytorch)
endif()
