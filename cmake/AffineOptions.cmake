# The language and warnings of every target in this project. None of them propagate to consumers.
option(AFFINE_WERROR "Treat warnings as errors" OFF)

function(affine_set_options target)
  set_target_properties(${target} PROPERTIES
    C_STANDARD 11 C_STANDARD_REQUIRED ON C_EXTENSIONS OFF CUDA_STANDARD 17 CUDA_STANDARD_REQUIRED ON)
  target_compile_definitions(${target} PRIVATE _GNU_SOURCE)
  # Without -ffp-contract=off, results would depend on -march, and differ between inlined copies of a function.
  set(c_options -ffp-contract=off -Wall -Wextra -Wpedantic -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla)
  # The launchers use nothing of the C++ runtime, so a C program links the static library without it.
  set(cuda_options -Xcompiler=-Wall,-fno-exceptions,-fno-threadsafe-statics -Xfatbin=-compress-all)
  if(AFFINE_WERROR)
    list(APPEND c_options -Werror)
    list(APPEND cuda_options -Werror=all-warnings)
  endif()
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:C>:${c_options}>" "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_options}>")
endfunction()
