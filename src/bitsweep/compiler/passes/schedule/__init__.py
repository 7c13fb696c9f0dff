"""Phase 6: schedules for those, and the virtual machine."""
