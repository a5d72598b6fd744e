target_sources(affine_objects PRIVATE
  bitsandbytes.c config.c eight_bit.c fp4.c gptq.c packed_integers.c scales.c table.c tensors.c)
