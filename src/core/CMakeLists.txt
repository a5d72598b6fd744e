target_sources(affine_objects PRIVATE activation.c allocator.c device.c dtype.c error.c kernel.c
  packed_weight.c problem.c quantized.c workspace.c)
