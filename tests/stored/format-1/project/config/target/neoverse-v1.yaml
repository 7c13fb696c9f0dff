# Graviton 3: the int8 matrix multiply. The kernels are NEON, so SVE is not required.
cpu: neoverse-v1
triple: aarch64-linux-gnu
attributes: [-sve]
qemu: max
