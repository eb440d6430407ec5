"""Redirecting huggingface_hub to a mock of the Hub on loopback."""

import threading
from contextlib import contextmanager
from http.server import HTTPServer

import huggingface_hub
from huggingface_hub import constants


@contextmanager
def serve_mock_hub(handler_class, cache_directory, monkeypatch):
    """Serve `handler_class` as the Hub, with a test token and an empty `cache_directory`. Yield the server."""
    with HTTPServer(("127.0.0.1", 0), handler_class) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        # If a later huggingface_hub builds its URLs differently, fail before the test contacts the real Hub.
        assert huggingface_hub.hf_hub_url("owner/name", "file").startswith(f"{endpoint}/")
        assert huggingface_hub.HfApi().endpoint == endpoint
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache_directory))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_TOKEN", "hf_test")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        try:
            yield server
        finally:
            server.shutdown()
