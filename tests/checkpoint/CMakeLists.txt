add_library(affine_test_files OBJECT files.c)
affine_set_options(affine_test_files)
target_link_libraries(affine_test_files PUBLIC affine_test_support)

foreach(part IN ITEMS directories format load overflow related released round_trip save)
  affine_add_test(checkpoint_${part} CPU CUDA SOURCES $<TARGET_OBJECTS:affine_test_files>)
endforeach()

add_library(affine_test_quantized_files OBJECT quantized_files.c)
affine_set_options(affine_test_quantized_files)
target_link_libraries(affine_test_quantized_files PUBLIC affine_test_support)
set(quantized_files $<TARGET_OBJECTS:affine_test_files> $<TARGET_OBJECTS:affine_test_quantized_files>)
foreach(part IN ITEMS fixtures projections quantized)
  affine_add_test(checkpoint_${part} CPU CUDA SOURCES ${quantized_files})
endforeach()
affine_add_test(checkpoint_quantized_errors CPU SOURCES ${quantized_files})
set(AFFINE_FIXTURES_DIRECTORY ${PROJECT_SOURCE_DIR}/../shared/quantized-fixtures
    CACHE PATH "Quantized checkpoints with a manifest.json; their test is skipped without them")
target_compile_definitions(test_checkpoint_fixtures PRIVATE FIXTURES_DIRECTORY="${AFFINE_FIXTURES_DIRECTORY}")

foreach(part IN ITEMS adapter save_quantized write)
  affine_add_test(checkpoint_${part} CPU CUDA SOURCES ${quantized_files})
endforeach()
target_sources(test_checkpoint_adapter PRIVATE gguf_writer.c)
target_compile_definitions(test_checkpoint_adapter PRIVATE FIXTURES_DIRECTORY="${AFFINE_FIXTURES_DIRECTORY}")

affine_add_test(gguf_format CPU SOURCES gguf_writer.c $<TARGET_OBJECTS:affine_test_files>)
affine_add_test(gguf_values CPU CUDA SOURCES gguf_writer.c $<TARGET_OBJECTS:affine_test_files>)

set(released_directory ${PROJECT_SOURCE_DIR}/tests/released)
target_compile_definitions(test_checkpoint_released PRIVATE RELEASED_DIRECTORY="${released_directory}")
# A regenerated file would no longer test compatibility with the release.
add_test(NAME cpu.checkpoint_released_sha256 COMMAND ${CMAKE_COMMAND} -E sha256sum
                                                     ${released_directory}/0.1.0/layers.safetensors)
set_tests_properties(
  cpu.checkpoint_released_sha256
  PROPERTIES LABELS cpu PASS_REGULAR_EXPRESSION "^fbe6f15c7a76c62628beb247b15ed3b139e4fcd932867a76006be871e09f3d66 ")

if(TARGET example_feed_forward)
  affine_add_test(feed_forward CPU CUDA SOURCES $<TARGET_OBJECTS:affine_test_files>)
  target_compile_definitions(test_feed_forward PRIVATE EXAMPLE_PATH="$<TARGET_FILE:example_feed_forward>")
  add_dependencies(test_feed_forward example_feed_forward)
  # The example exits at its first error, with its objects alive.
  set_tests_properties(cuda.feed_forward PROPERTIES ENVIRONMENT GPUSIM_LEAKS=0)
endif()

option(AFFINE_FUZZ "Build the libFuzzer targets (clang), instrumenting the library for them" OFF)
if(AFFINE_FUZZ)
  add_subdirectory(fuzz)
endif()
