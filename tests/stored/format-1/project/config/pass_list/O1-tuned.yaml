# TVM's lowering alone. With tuning.searches=[metaschedule], MetaSchedule schedules every operator.
passes:
  - use_tuned_kernels
  - fold_constants
  - fuse_operators
  - schedule_generic
  - plan_memory
