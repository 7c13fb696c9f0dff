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
  - w4a4-r
  - w3a8-r
  - w2a4-r
  - w2a2-r
  - w1a2
  - w1a1
  - mixed
  - mixed-size
passes: [O3]
baselines: []
# For each of the four rows that end in -r.
reconstruction:
  seconds: 300
