# Weights only, with a float16 scale for every 32 inputs. The arithmetic is float32.
weights:
  bits: 4
  group_size: 32
  rounding: gptq
first_and_last_bits: 8
embeddings: true
