"""Operators that several backends have a kernel for, each with its pattern."""
