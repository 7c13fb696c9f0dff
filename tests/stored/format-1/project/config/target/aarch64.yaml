# Any 64-bit Arm CPU.
cpu: generic
triple: aarch64-linux-gnu
qemu: cortex-a53
