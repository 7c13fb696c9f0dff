"""From a lowered module to a CUDA library, which needs only the driver."""
