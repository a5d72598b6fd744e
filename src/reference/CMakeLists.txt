target_sources(affine_objects PRIVATE
  backend.c dot_product.c optimizer.c quantized_weight.c random_operands.c reference.c)
