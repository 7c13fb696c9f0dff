# 2-bit weights and 4-bit activations, fitted to the float model for reconstruction.seconds.
weights:
  bits: 2
  rounding: reconstructed
activations:
  bits: 4
  per_channel: true
  wide_shortcuts: true
first_and_last_bits: 8
smoothing: 0.5
