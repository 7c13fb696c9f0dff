# Bias, activation and residual add run apart from their kernel.
base: O3
remove: [fuse_epilogues]
