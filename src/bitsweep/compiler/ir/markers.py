"""How a library tells a listener the sizes of a matrix product. It needs no TVM."""

MARKER, MARKER_FUNCTION = "bitsweep.workload", "vm.builtin.make_tuple"
