# A single-language consumer project that gets affine from an installed package or with FetchContent.
cmake_minimum_required(VERSION 3.22)
project(consumer ${LANGUAGE})

if(AFFINE_SOURCE)
  # affine must be unaffected by these, as it is by the lack of a build type.
  string(APPEND CMAKE_C_FLAGS " -ffast-math -O0")
  add_compile_options($<$<COMPILE_LANGUAGE:C>:-ffinite-math-only> $<$<COMPILE_LANGUAGE:CUDA>:--use_fast_math>)
  include(FetchContent)
  FetchContent_Declare(affine SOURCE_DIR ${AFFINE_SOURCE})
  FetchContent_MakeAvailable(affine)
else()
  find_package(affine 0.1 REQUIRED) # a later version satisfies it
endif()

add_executable(consumer ${PROGRAM})
target_link_libraries(consumer PRIVATE affine::affine)
