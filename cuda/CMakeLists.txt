file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c *.cu)
target_sources(affine_objects PRIVATE ${sources})

# With plain sm_90 code beside sm_90a, a Hopper could run either, so wgmma is used only when it has no such choice.
set(sm90a OFF)
if(CMAKE_CUDA_ARCHITECTURES MATCHES "(^|;)90a" AND NOT CMAKE_CUDA_ARCHITECTURES MATCHES "(^|;)90(-real)?(;|$)")
  set(sm90a ON)
endif()
list(JOIN CMAKE_CUDA_ARCHITECTURES "," architectures)
set_property(SOURCE device.c TARGET_DIRECTORY affine_objects PROPERTY COMPILE_DEFINITIONS
  AFFINE_WITH_SM90A=$<BOOL:${sm90a}> AFFINE_CUDA_ARCHITECTURES="${architectures}")
