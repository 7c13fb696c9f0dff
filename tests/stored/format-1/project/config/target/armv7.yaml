# 32-bit Arm with NEON, such as a Raspberry Pi 2. Add `rpc` to run it.
cpu: cortex-a7
triple: armv7a-linux-gnueabihf
