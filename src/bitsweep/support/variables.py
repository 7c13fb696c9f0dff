"""Environment variables of other programs that several packages must spell alike."""

RUNTIME_ONLY_VARIABLE = "TVM_USE_RUNTIME_LIB"
