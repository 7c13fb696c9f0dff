# The weights are -3, -1, 1 and 3. Accuracy collapses, unless it is reconstructed as in w2a2-r.
weights:
  bits: 2
  rounding: gptq
activations:
  bits: 2
first_and_last_bits: 8
smoothing: 0.5
