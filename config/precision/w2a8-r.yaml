# 2-bit weights and 8-bit activations, fitted to the float model for reconstruction.seconds.
weights:
  bits: 2
  rounding: reconstructed
activations:
  bits: 8
  per_channel: true
first_and_last_bits: 8
smoothing: 0.5
