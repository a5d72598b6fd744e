target_sources(affine_objects PRIVATE atomic_file.c input_file.c json_reader.c text.c)
