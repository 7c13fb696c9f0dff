# The operators that are left to TVM are not fused.
base: O3
remove: [fuse_operators]
