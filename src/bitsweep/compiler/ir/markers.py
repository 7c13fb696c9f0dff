"""What a listener to a library's calls meets beside its kernels. It needs no TVM."""

MARKER, MARKER_FUNCTION = "bitsweep.workload", "vm.builtin.make_tuple"
"""They tell the sizes of a matrix product."""
WEIGHT_FUNCTION = "bitsweep_weight"
"""Gives one of the library's large constants."""
