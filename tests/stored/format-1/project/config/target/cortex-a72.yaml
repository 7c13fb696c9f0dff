# Raspberry Pi 4: widening multiplies.
cpu: cortex-a72
triple: aarch64-linux-gnu
qemu: cortex-a72
