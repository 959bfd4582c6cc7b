"""From a trained model to an ONNX file, for `longhaul onnx`."""
