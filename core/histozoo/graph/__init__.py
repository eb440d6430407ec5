"""Build features and classifiers as ONNX graphs that run in both ONNX Runtime and OpenCV."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
