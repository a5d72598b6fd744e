# Makes affine's results and speed independent of inherited flags. It changes nothing outside affine's directories.

# Flags that change floating-point results. As linker flags, some also enable flush-to-zero for the whole process.
set(removed_flags
  -ffast-math -funsafe-math-optimizations -fassociative-math -freciprocal-math -ffinite-math-only -fno-signed-zeros
  -fno-trapping-math -fno-honor-[a-z]+ -fapprox-func -ffp-model=[a-z]+ -fdenormal-fp-math=[a-z-]+ -mdaz-ftz
  -fsingle-precision-constant -mfpmath=387 -mrecip
  --?use_fast_math "--?ftz[= ]true" "--?prec-(div|sqrt)[= ]false" "--?fmad[= ]false")
# Link-time optimization would leave no machine code for AffineLibrary.cmake to prelink.
list(APPEND removed_flags "-flto(=[a-z0-9]+)?")
set(CMAKE_UNITY_BUILD OFF)
if(NOT PROJECT_IS_TOP_LEVEL)
  list(APPEND removed_flags "-O[0-3gsz]?" -G --device-debug)
  set(CMAKE_CUDA_SEPARABLE_COMPILATION OFF)
endif()
list(JOIN removed_flags "|" removed_flags)

# Filters a command line or a list of options, which may contain generator expressions and -Xcompiler= arguments.
function(affine_filter_flags variable)
  string(REPLACE "-Ofast" "-O3" flags " ${${variable}} ")
  while(flags MATCHES "([ ;:,=\"])(${removed_flags})[ ;,>\"]")
    # A flag with no effect replaces it, because -Xcompiler must keep an argument.
    string(REPLACE "${CMAKE_MATCH_2}" "-UAFFINE_UNUSED" replacement "${CMAKE_MATCH_0}")
    string(REPLACE "${CMAKE_MATCH_0}" "${replacement}" flags "${flags}")
  endwhile()
  string(STRIP "${flags}" flags)
  set(${variable} "${flags}" PARENT_SCOPE)
endfunction()

foreach(suffix "" _${CMAKE_BUILD_TYPE} _DEBUG _RELEASE _RELWITHDEBINFO _MINSIZEREL)
  string(TOUPPER "${suffix}" suffix)
  set(CMAKE_INTERPROCEDURAL_OPTIMIZATION${suffix} OFF)
  foreach(kind C CUDA SHARED_LINKER)
    affine_filter_flags(CMAKE_${kind}_FLAGS${suffix})
  endforeach()
endforeach()
foreach(property COMPILE_OPTIONS LINK_OPTIONS)
  get_directory_property(options ${property})
  affine_filter_flags(options)
  set_property(DIRECTORY PROPERTY ${property} ${options})
endforeach()
remove_definitions(-ffast-math -Ofast) # add_definitions accepts any flag

# The parent's build type is about the parent's code: unoptimized, the microkernels keep no accumulator in a register.
if(NOT PROJECT_IS_TOP_LEVEL)
  add_compile_options(-O3)
endif()
