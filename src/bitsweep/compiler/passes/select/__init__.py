"""Phase 1: what our kernels compute."""
