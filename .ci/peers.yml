# The CPU libraries that affine-bench compares with.
channels: [conda-forge]
dependencies:
  - onednn
  - openblas
