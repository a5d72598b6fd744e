cmake_minimum_required(VERSION 3.22)

file(STRINGS include/affine/version.h version_lines REGEX "^#define AFFINE_VERSION_(MAJOR|MINOR|PATCH) ")
string(REGEX MATCHALL "[0-9]+" version_numbers "${version_lines}")
list(JOIN version_numbers . version)
project(affine VERSION ${version} DESCRIPTION "torch.nn.Linear for C and CUDA programs" LANGUAGES C)

set(AFFINE_CUDA AUTO CACHE STRING "Build the CUDA device: AUTO (where there is a toolkit), ON or OFF")
set_property(CACHE AFFINE_CUDA PROPERTY STRINGS AUTO ON OFF)
set(AFFINE_GPU_LAUNCHER "" CACHE STRING "Launcher command (a list) for the GPU tests; if set, they never skip")
option(AFFINE_BUILD_TOOLS "Build affine-bench and the examples" ${PROJECT_IS_TOP_LEVEL})
if(PROJECT_IS_TOP_LEVEL)
  option(BUILD_SHARED_LIBS "Build a shared library" ON)
  option(BUILD_TESTING "Build the tests" ON)
  if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
  endif()
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
endif()

list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/cmake)
include(GNUInstallDirs)
include(AffineCuda)
include(AffineOptions)
find_package(Jansson REQUIRED)
find_package(Threads REQUIRED)

set(affine_dependencies Jansson::Jansson Threads::Threads m)
if(AFFINE_WITH_CUDA)
  list(APPEND affine_dependencies ${AFFINE_CUDA_RUNTIME} ${CMAKE_DL_LIBS})
  list(APPEND CMAKE_BUILD_RPATH ${CUDAToolkit_LIBRARY_DIR}) # where dlopen finds cuBLASLt
endif()

# The library's code. Tests link it directly, to access symbols that the library does not export.
add_library(affine_objects OBJECT)
affine_set_options(affine_objects)
set_target_properties(affine_objects PROPERTIES
  POSITION_INDEPENDENT_CODE ON C_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden)
target_include_directories(affine_objects PUBLIC include src .)
target_compile_definitions(affine_objects PUBLIC AFFINE_WITH_CUDA=$<BOOL:${AFFINE_WITH_CUDA}>)
target_link_libraries(affine_objects PUBLIC ${affine_dependencies})
add_subdirectory(src)
if(AFFINE_WITH_CUDA)
  add_subdirectory(cuda)
endif()

add_library(affine $<TARGET_OBJECTS:affine_objects>)
add_library(affine::affine ALIAS affine)
target_include_directories(affine PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(affine PRIVATE ${affine_dependencies})
# Option structs may grow, so until 1.0 every minor version has its own soname.
set_target_properties(affine PROPERTIES LINKER_LANGUAGE C VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
# nodelete: idle worker threads would crash if dlclose unmapped their code.
target_link_options(affine PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/affine.map LINKER:-z,nodelete)
include(AffineInstall)

if(AFFINE_BUILD_TOOLS)
  find_package(OpenMP REQUIRED COMPONENTS C) # for affine-bench's peak probes
  add_subdirectory(bench)
  add_subdirectory(examples)
endif()
if(PROJECT_IS_TOP_LEVEL AND BUILD_TESTING)
  enable_testing()
  add_subdirectory(tests)
endif()
