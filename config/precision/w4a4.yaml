# 4-bit weights and activations.
weights:
  bits: 4
  rounding: gptq
activations:
  bits: 4
first_and_last_bits: 8
smoothing: 0.5
