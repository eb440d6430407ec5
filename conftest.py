import os

import histozoo  # noqa: F401  (disables ONNX Runtime's telemetry before any test imports it)
import pytest
from histozoo.zoo.weights import MAX_TIMEOUT_SECONDS
from hypothesis import settings

# The oracles download through their own libraries.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT") or 0) > MAX_TIMEOUT_SECONDS:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(MAX_TIMEOUT_SECONDS)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Run the files with slow tests first, so that no worker starts one when the others are finishing."""
    slow_paths = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow_paths)


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache(tmp_path_factory):
    os.environ["HISTOZOO_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["HISTOZOO_CONFIG"] = str(tmp_path_factory.mktemp("config"))
    os.environ.pop("HISTOZOO_CATALOGUES", None)


@pytest.fixture(scope="session")
def tiles(tmp_path_factory):
    """Three classes of real Kather tiles, from four slides each."""
    from helpers.data import link_kather_tiles

    return link_kather_tiles(tmp_path_factory.mktemp("tiles"))
