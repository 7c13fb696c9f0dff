"""From ONNX nodes to Relax, where TVM's own converters would not serve. See table.py."""
