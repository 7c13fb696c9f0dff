# An ONNX file that is already quantized, compiled as it is.
source: true
