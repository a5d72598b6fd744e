foreach(name simd_convert simd_elementwise simd_gemm simd_training)
  affine_add_test(${name} CPU SOURCES isas.c)
endforeach()
affine_add_test(process CPU)
