# Integer lowering, blocked layouts, direct kernels and fused epilogues.
passes:
  - select_kernels
  - lower_integers
  - lower_narrow_floats
  - fuse_epilogues
  - cancel_layouts
  - fold_constants
  - fuse_operators
  - schedule_generic
  - plan_memory
