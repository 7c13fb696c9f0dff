# What LLVM assumes when it is told no CPU: SSE2 and nothing later.
cpu: generic
triple: x86_64-linux-gnu
