# Graviton 2 and Ampere Altra: the int8 dot product.
cpu: neoverse-n1
triple: aarch64-linux-gnu
qemu: neoverse-n1
