# 3-bit weights and 8-bit activations.
weights:
  bits: 3
  rounding: gptq
activations:
  bits: 8
first_and_last_bits: 8
smoothing: 0.5
