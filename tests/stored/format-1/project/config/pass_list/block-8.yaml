# Eight channels are stored together, not sixteen.
base: O3
add:
  - {name: select_kernels, args: {block: 8}}
