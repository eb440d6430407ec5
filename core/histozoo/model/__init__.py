"""The model file: one ONNX graph from pixels to probabilities, and its model card."""
