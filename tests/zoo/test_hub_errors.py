"""Each HTTP error from the Hugging Face Hub is reported with its cause. A loopback server mocks the Hub."""

from http.server import BaseHTTPRequestHandler

import histozoo
import pytest
from helpers.hub import serve_mock_hub
from huggingface_hub import constants

# For each model name: the status, the headers, and the expected message.
RESPONSES = {
    "forbidden": (403, {}, "403: the token lacks permission.*settings/tokens"),
    "expired": (401, {"X-Error-Message": "Invalid credentials in Authorization header"}, "401: .* rejects the token"),
    "private": (401, {"X-Error-Code": "RepoNotFound"}, "no such model, or it is private.*hf auth login"),
    "unknown": (404, {}, "no such model"),
    "empty": (404, {"X-Error-Code": "EntryNotFound"}, "no such file"),
    "gated": (403, {"X-Error-Code": "GatedRepo"}, "Ask for access"),
    "gated-anonymous": (401, {"X-Error-Code": "GatedRepo"}, "Ask for access"),
    "withdrawn": (410, {}, "HTTP 410"),
}


class HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        status, headers, _ = RESPONSES.get(self.path.split("/")[2], (404, {}, ""))
        self.send_response(status)
        for name, value in {**headers, "Content-Length": "0"}.items():
            self.send_header(name, value)
        self.end_headers()

    do_GET = do_HEAD


@pytest.fixture(autouse=True)
def _mock_hub(tmp_path, monkeypatch):
    with serve_mock_hub(HubHandler, tmp_path, monkeypatch):
        yield


@pytest.mark.parametrize("name", RESPONSES)
def test_hub_http_error_reports_cause(name):
    with pytest.raises(histozoo.HistozooError, match=RESPONSES[name][2]):
        histozoo.load(f"hf://owner/{name}/model.onnx")


def test_hub_unreachable_when_offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(histozoo.HistozooError, match=r"cannot be reached\)\. Download"):
        histozoo.load("hf://owner/forbidden/model.onnx")
