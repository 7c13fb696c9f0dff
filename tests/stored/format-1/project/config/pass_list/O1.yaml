# TVM's fusion and the generic schedule.
passes:
  - fold_constants
  - fuse_operators
  - schedule_generic
  - plan_memory
