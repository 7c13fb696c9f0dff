# config/pass_list/own.yaml
base: O3
add:
  - {_target_: mine.matmul, level: kernel}
  - {_target_: mine.unroll_loops, level: tir, after: schedule_generic, args: {steps: 64}}
