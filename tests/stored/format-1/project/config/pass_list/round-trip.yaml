# Integer kernels write floats, which are quantized again for the next.
base: O3
add:
  - {name: fuse_epilogues, args: {requantize: false}}
