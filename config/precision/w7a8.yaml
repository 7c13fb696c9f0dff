# Two such products never saturate 16 bits, so x86 without VNNI is exact at full speed.
weights:
  bits: 7
activations:
  bits: 8
  per_channel: true
smoothing: 0.5
float_below_db: 20
