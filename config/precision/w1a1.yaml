# Bit-serial. The weights are -1 and 1. Without retraining, accuracy collapses.
weights:
  bits: 1
  rounding: gptq
activations:
  bits: 1
first_and_last_bits: 8
smoothing: 0.5
