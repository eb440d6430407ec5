"""Execution of one request."""

import logging
from pathlib import Path

from histozoo import HistozooError

from histozoo_qupath.menu.inference import list_models, run_model
from histozoo_qupath.menu.protocol import MessageHandler, Request
from histozoo_qupath.menu.training import train_model


def handle_request(request_path: Path) -> int:
    """Return the exit status, which is 1 if anything failed or was excluded."""
    handler = MessageHandler()
    logger = logging.getLogger("histozoo")
    logger.addHandler(handler)
    try:
        request = Request.model_validate_json(request_path.read_bytes())
        {"list": list_models, "run": run_model, "train": train_model}[request.action](request)
    except (HistozooError, OSError) as error:
        logger.error("%s", error)
    finally:
        logger.removeHandler(handler)
    return int(handler.has_errors)
