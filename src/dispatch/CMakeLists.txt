target_sources(affine_objects PRIVATE
  autotune.c block_search.c blocked_plan.c chain_verifier.c plan_cache.c planner.c problem_sizes.c tuning_document.c
  tuning_file.c tuning_keys.c tuning_operands.c verifier.c)
