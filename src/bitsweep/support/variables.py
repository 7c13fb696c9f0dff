"""Environment variables that several packages must spell alike."""

RUNTIME_ONLY_VARIABLE = "TVM_USE_RUNTIME_LIB"
SHARED_CORES_VARIABLE = "BITSWEEP_SHARES_CORES"
"""Set in a step that others run beside, whose idle threads must soon give way."""
