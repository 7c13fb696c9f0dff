# On a GPU, no tensor cores: int8 multiplies with dp4a, and the rest in float32.
base: O3
add:
  - {name: select_kernels, args: {tensor_cores: false}}
