# Sets AFFINE_WITH_CUDA and, if it is on, the architectures and AFFINE_CUDA_RUNTIME.
set(AFFINE_WITH_CUDA OFF)
if(AFFINE_CUDA STREQUAL "AUTO")
  find_package(CUDAToolkit 12 QUIET)
elseif(AFFINE_CUDA)
  find_package(CUDAToolkit 12 REQUIRED)
endif()
if(AFFINE_CUDA AND CUDAToolkit_FOUND AND NOT DEFINED ENV{CUDACXX})
  set(ENV{CUDACXX} ${CUDAToolkit_NVCC_EXECUTABLE})
endif()
if(AFFINE_CUDA STREQUAL "AUTO" AND CUDAToolkit_FOUND)
  include(CheckLanguage)
  check_language(CUDA) # nvcc may reject the host C++ compiler
endif()
if(NOT AFFINE_CUDA OR (AFFINE_CUDA STREQUAL "AUTO" AND NOT (CUDAToolkit_FOUND AND CMAKE_CUDA_COMPILER)))
  message(STATUS "affine: building for the CPU only (AFFINE_CUDA=${AFFINE_CUDA}; CUDA needs a working nvcc 12 or later)")
  return()
endif()
set(AFFINE_WITH_CUDA ON)

# sm_80 SASS also runs on sm_86 and sm_89. Its PTX is JIT-compiled on later GPUs that have no SASS here.
set(architectures 75-real 80 90a-real)
if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
  list(APPEND architectures 100-real 120-real)
endif()
# When a parent project enables CUDA and names no architecture, CMake caches nvcc's default, with this help text.
get_property(architectures_help CACHE CMAKE_CUDA_ARCHITECTURES PROPERTY HELPSTRING)
if(DEFINED ENV{CUDAARCHS})
  # enable_language reads it.
elseif(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES "${architectures}" CACHE STRING "CUDA architectures to compile for")
elseif(architectures_help STREQUAL "CUDA architectures" AND CMAKE_CUDA_ARCHITECTURES MATCHES "^(52|75)$"
       AND CMAKE_CUDA_ARCHITECTURES STREQUAL "$CACHE{CMAKE_CUDA_ARCHITECTURES}")
  set(CMAKE_CUDA_ARCHITECTURES "${architectures}")
endif()
enable_language(CUDA)

string(TOLOWER "${CMAKE_CUDA_RUNTIME_LIBRARY}" runtime)
if(runtime STREQUAL "shared")
  set(AFFINE_CUDA_RUNTIME CUDA::cudart)
else()
  set(AFFINE_CUDA_RUNTIME CUDA::cudart_static)
endif()
message(STATUS "affine: building with CUDA ${CUDAToolkit_VERSION} for ${CMAKE_CUDA_ARCHITECTURES}")
