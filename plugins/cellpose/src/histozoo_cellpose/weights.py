"""Locate and identify Cellpose's weights."""

import hashlib
import os
from pathlib import Path

from histozoo import HistozooError, UsageError, fetch_weights

REPOSITORY = "mouseland/cellpose-sam"
PRETRAINED_NAMES = ("cpsam_v2", "cpsam")


def find_weights(weights: str) -> Path:
    """Return the file that the setting `weights` names. Cellpose itself would replace a wrong name by its default."""
    if weights in PRETRAINED_NAMES:
        cellpose_path = Path(os.environ.get("CELLPOSE_LOCAL_MODELS_PATH") or Path.home() / ".cellpose/models", weights)
        return cellpose_path if cellpose_path.is_file() else fetch_weights(REPOSITORY, weights)
    path = Path(weights).expanduser()
    if not path.is_file():
        raise UsageError(
            f"The Cellpose weights '{weights}' are neither a file nor one of {', '.join(PRETRAINED_NAMES)}."
        )
    return path


def compute_local_digest(weights: str, expected_digest: str | None) -> str:
    """Return the SHA-256 of the user's file `weights`, or "" for pretrained weights, which their name identifies."""
    if weights in ("", *PRETRAINED_NAMES):
        return ""
    with find_weights(weights).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if expected_digest and digest != expected_digest:
        raise HistozooError(
            f"{weights} has changed since it was recorded. Restore that file, or train the model again."
        )
    return digest
