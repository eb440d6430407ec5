"""A model zoo for histopathology. For research, not for diagnosis."""

import os

import lazy_loader

from histozoo.utils import threads as _threads

# The build of core and of every plugin reads its version from this line.
__version__ = "0.2.0"

# ONNX Runtime reports its use over the network unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
_threads.set_thread_pool_defaults()

# The public names are listed in __init__.pyi and imported on first use, so that start-up stays quick.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
