"""Instruction sets, and their multiply-adds."""
