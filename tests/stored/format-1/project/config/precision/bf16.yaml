# As fp16, in bfloat16, with the CPU's own dot product where it has one.
weights:
  bits: 16
  format: bfloat
activations:
  bits: 16
  format: bfloat
