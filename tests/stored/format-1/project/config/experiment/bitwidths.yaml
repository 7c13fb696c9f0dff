# What each bit-width buys and costs.
precisions:
  - fp32
  - fp16
  - bf16
  - fp8
  - int16
  - int8
  - w7a8
  - w4g32
  - w4a8
  - w3a8
  - w4a4
  - w2a2
  - w1a2
  - w1a1
  - mixed
  - mixed-size
passes: [O3]
baselines: []
