"""Rules for the ONNX forms that TVM's importer lacks or gets wrong."""
