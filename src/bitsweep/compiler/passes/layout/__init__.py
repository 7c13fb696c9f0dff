"""Phase 2: how their tensors are stored."""
