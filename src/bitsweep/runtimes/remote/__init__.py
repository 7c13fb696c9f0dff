"""Libraries that run on another CPU: over RPC, or under QEMU."""
