# 3-bit weights and 3-bit activations, fitted to the float model for reconstruction.seconds.
weights:
  bits: 3
  rounding: reconstructed
activations:
  bits: 3
  per_channel: true
  wide_shortcuts: true
first_and_last_bits: 8
smoothing: 0.5
