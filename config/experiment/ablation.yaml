# O3, and O3 with one thing changed at a time.
passes:
  - O3
  - no-fusion
  - no-layout
  - no-winograd
  - no-folding
  - no-operator-fusion
  - no-generic-schedule
  - no-memory-planning
  - simulated
  - round-trip
  - fixed-point
  - block-8
  - bytecode-vm
  - compiled-vm
dataset:
  limit: 200
