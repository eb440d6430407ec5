"""Load Cellpose's network once for all worker threads."""

import threading
import warnings
from functools import lru_cache

from cellpose.models import CellposeModel
from histozoo import HistozooError

from histozoo_cellpose.weights import find_weights

_LOCK = threading.Lock()

# Users cannot act on this warning, which Cellpose's decoding triggers in torch.
warnings.filterwarnings("ignore", "Sparse invariant checks", module="cellpose")


def load_model(weights: str, digest: str, use_gpu: bool) -> CellposeModel:
    """Return the model with `weights`. `digest` is only part of the cache key."""
    with _LOCK:
        return _load_cached_model(weights, digest, use_gpu)


@lru_cache(1)
def _load_cached_model(weights: str, digest: str, use_gpu: bool) -> CellposeModel:
    path = find_weights(weights)
    try:
        # bfloat16 is slow on most CPUs, and would make a GPU's cells differ from a CPU's.
        return CellposeModel(gpu=use_gpu, pretrained_model=str(path), use_bfloat16=False)
    except Exception as error:  # the errors of torch and pickle share no base class
        raise HistozooError(
            f"Cellpose cannot load {path} ({type(error).__name__}). It must be a complete Cellpose-SAM model from "
            "Cellpose 4. For another model, run Cellpose yourself and give its masks with --detections."
        ) from error
