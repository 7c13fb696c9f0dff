# O3, with kernels chosen by measurement.
passes:
  - select_kernels
  - lower_integers
  - lower_narrow_floats
  - fuse_epilogues
  - cancel_layouts
  - use_winograd
  - fuse_layers
  - use_tuned_kernels
  - fold_constants
  - fuse_operators
  - schedule_generic
  - plan_memory
