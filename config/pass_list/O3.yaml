# Everything, with kernels chosen by rule.
passes:
  - select_kernels
  - lower_integers
  - lower_narrow_floats
  - fuse_epilogues
  - cancel_layouts
  - use_winograd
  - fuse_layers
  - fold_constants
  - fuse_operators
  - schedule_generic
  - plan_memory
