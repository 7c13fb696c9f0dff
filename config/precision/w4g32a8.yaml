# 4-bit weights with a float16 scale for every 32 inputs, multiplied in integers. Each layer's input
# is rounded to 8 bits as the model runs, in blocks of 32 too.
weights:
  bits: 4
  group_size: 32
  signed_scales: true
  rounding: gptq
activations:
  bits: 8
  group_size: 32
embeddings: true
