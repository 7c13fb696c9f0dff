"""Phase 5: TVM's lowering for every other operator."""
