# w4g32 with each layer's input rounded to float16, as is usual on a GPU.
weights:
  bits: 4
  group_size: 32
  rounding: gptq
activations:
  bits: 16
  format: float
first_and_last_bits: 8
embeddings: true
