# Stock TVM, as the reference point.
passes:
  - plan_memory
