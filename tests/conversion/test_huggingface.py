"""`export --to huggingface`, uploads, and `hf://` revisions. A loopback server mocks the Hub."""

import base64
import hashlib
import json
import os
from http.server import BaseHTTPRequestHandler

import histozoo
import numpy as np
import pytest
from click.testing import CliRunner
from helpers.files import read_table
from helpers.hub import serve_mock_hub
from helpers.models import write_mean_colour_model
from helpers.patches import load_ihc_image
from histozoo import HistozooError, UsageError
from histozoo.cli.commands import cli
from huggingface_hub import ModelCard, constants

REPOSITORY = "lab/colon"


class RepositoryHandler(BaseHTTPRequestHandler):
    """The endpoints that create one repository, commit to it, and download from it."""

    def send_body(self, body, status=200, **headers):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {**headers, "Content_Length": len(content)}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def do_POST(self):
        records = list(map(json.loads, self.rfile.read(int(self.headers["Content-Length"])).splitlines()))
        self.server.posts[self.path] = records
        url = f"{constants.ENDPOINT}/{REPOSITORY}"
        if self.headers["Authorization"] != "Bearer hf_test":
            self.send_body({"error": "Invalid username or password."}, 401)
        elif "/preupload/" in self.path:
            files = [file | {"uploadMode": "regular", "shouldIgnore": False} for file in records[0]["files"]]
            self.send_body({"files": files})
        elif "/commit/" in self.path:
            files = {record["value"]["path"]: base64.b64decode(record["value"]["content"]) for record in records[1:]}
            commit = hashlib.sha1(repr(files).encode()).hexdigest()
            self.server.commits[commit] = files
            self.send_body({"commitOid": commit, "commitUrl": f"{url}/commit/{commit}"})
        else:
            self.send_body({"url": url})

    def send_listing(self):
        if not self.server.commits:
            self.send_body({}, 401, X_Error_Code="RepoNotFound")
            return
        commit, files = list(self.server.commits.items())[-1]
        if "/tree/" in self.path:
            self.send_body([{"type": "file", "path": name, "size": len(files[name]), "oid": name} for name in files])
        else:
            self.send_body({"id": REPOSITORY, "sha": commit, "siblings": [{"rfilename": name} for name in files]})

    def do_GET(self):
        if self.path.startswith(f"/api/models/{REPOSITORY}"):
            self.send_listing()
            return
        revision, _, name = self.path.removeprefix(f"/{REPOSITORY}/resolve/").partition("/")
        commits = list(self.server.commits)
        commit = {"main": commits[-1], "v1": commits[0]}.get(revision, revision) if commits else None
        if commit in commits:
            content = self.server.commits[commit][name]
            if byte_range := self.headers["Range"]:
                start, last = map(int, byte_range.removeprefix("bytes=").split("-"))
                self.server.range_sizes.append(last + 1 - start)
                self.send_body(content[start : last + 1], 206)
                return
            self.send_body(content, X_Repo_Commit=commit, ETag=hashlib.sha1(content).hexdigest())
        else:
            self.send_body({}, 404, X_Error_Code="RevisionNotFound")

    do_HEAD = do_GET


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with serve_mock_hub(RepositoryHandler, tmp_path / "hub", monkeypatch) as server:
        server.posts = {}
        server.commits = {}
        server.range_sizes = []
        yield server


def test_model_card_has_hub_metadata_and_nothing_is_uploaded(hub, tmp_path):
    histozoo.fetch("gd-glcm.kather2016", tmp_path / "m.onnx")
    description = "<script>x</script>\n---\nlicense: mit [link](page)"
    card = histozoo.describe(tmp_path / "m.onnx", description=description, stain="H&E: #1", licence="CC BY-NC 4.0")
    files = histozoo.export(tmp_path / "m.onnx", tmp_path / "out", to="huggingface")
    assert ([file.name for file in files], hub.posts) == (["README.md", "model.onnx"], {})
    hub_card = ModelCard.load(files[0])
    metadata = hub_card.data
    assert (metadata.license, metadata.pipeline_tag) == ("cc-by-nc-4.0", "image-classification")
    assert "H&E: #1" in metadata.tags
    assert {result.metric_type: result.metric_value for result in metadata.eval_results} == {
        "accuracy": card.scores.accuracy,
        "balanced_accuracy": card.scores.balanced_accuracy,
    }
    assert r"&lt;script&gt;x&lt;/script&gt; --- license: mit \[link\](page)" in hub_card.text


@pytest.mark.slow
def test_repository_and_export_directory_are_catalogues(hub, tmp_path, monkeypatch):
    def publish(stain):
        histozoo.describe(model_path, stain=stain)
        histozoo.export(model_path, tmp_path / "out", to="huggingface", upload=REPOSITORY, overwrite=True)

    model_path = tmp_path / "m.onnx"
    histozoo.fetch("tfts-lstm.kather2016", model_path)
    publish("Ki-67")
    monkeypatch.setenv("HISTOZOO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HISTOZOO_CATALOGUES", os.pathsep.join([f"hf://{REPOSITORY}", str(tmp_path / "out")]))
    hub_entry, directory_entry = histozoo.models(stain="ki67")
    assert directory_entry["name"] == "out.model"
    assert 0 < sum(hub.range_sizes) < model_path.stat().st_size / 4
    publish("CD3")
    model = histozoo.load(hub_entry["name"])
    assert (model.card.stain, model.url) == ("Ki-67", f"hf://{REPOSITORY}@{next(iter(hub.commits))}/model.onnx")
    histozoo.catalogues(update=True)
    assert histozoo.info(hub_entry["name"]).stain == "CD3"
    with pytest.raises(histozoo.HistozooError, match=r"Cannot read the catalogue .*no such model"):
        histozoo.catalogues(add="hf://owner/missing")


def test_upload_then_run_each_revision(hub, tmp_path, monkeypatch):
    first_model = write_mean_colour_model(tmp_path, classes=list("abc"))
    second_model = write_mean_colour_model(tmp_path, 32, classes=list("xyz"))
    (tmp_path / "out").mkdir()
    (tmp_path / "out/patients.csv").write_text("not part of the export")
    arguments = ["export", first_model, "--to", "huggingface", "-o", tmp_path / "out", "--upload", REPOSITORY]
    CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
    assert hub.posts["/api/repos/create"][0]["visibility"] == "private"
    ((first_commit, files),) = hub.commits.items()
    assert files == {"README.md": (tmp_path / "out/README.md").read_bytes(), "model.onnx": first_model.read_bytes()}

    first_url = f"hf://{REPOSITORY}@{first_commit}/model.onnx"
    (actual,), (expected,) = (
        histozoo.infer(model, load_ihc_image(), tmp_path / name, mpp=0.5)
        for name, model in (("remote", f"hf://{REPOSITORY}/model.onnx"), ("local", first_model))
    )
    assert actual.model == read_table(tmp_path / "remote/summary.csv")[0]["model"] == first_url
    np.testing.assert_array_equal(*(histozoo.read_result(run.folder)[1].probabilities for run in (actual, expected)))

    histozoo.export(second_model, tmp_path / "out", to="huggingface", upload=REPOSITORY, public=True, overwrite=True)
    assert hub.posts["/api/repos/create"][0]["visibility"] == "public"
    assert histozoo.load(f"hf://{REPOSITORY}").url == first_url  # the cached copy
    latest_model = histozoo.load(f"hf://{REPOSITORY}@main/model.onnx")
    assert (latest_model.card.class_names, list(hub.commits)[1] in latest_model.url) == (list("xyz"), True)
    assert histozoo.load(f"hf://{REPOSITORY}@v1/model.onnx").url == first_url
    with pytest.raises(HistozooError, match="has no revision 'v2'"):
        histozoo.load(f"hf://{REPOSITORY}@v2/model.onnx")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for revision in (first_commit, "v1"):
        assert histozoo.info(f"hf://{REPOSITORY}@{revision}/model.onnx").class_names == list("abc")


def test_rejected_upload_keeps_files(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    with pytest.raises(HistozooError, match=r"HTTP 401.*hf auth login"):
        histozoo.export(write_mean_colour_model(tmp_path), tmp_path / "out", to="huggingface", upload=REPOSITORY)
    assert ((tmp_path / "out/model.onnx").exists(), hub.commits) == (True, {})


@pytest.mark.parametrize(
    "options",
    [
        {"to": "qupath", "upload": REPOSITORY},
        {"to": "huggingface", "public": True},
        {"to": "huggingface", "upload": "a"},
    ],
)
def test_invalid_upload_options(options, tmp_path):
    with pytest.raises(UsageError, match="--upload"):
        histozoo.export("gd-glcm.kather2016", tmp_path / "out", **options)


@pytest.mark.parametrize("url", ["hf://", "hf://lab", "hf://lab/colon@/m.onnx", "hf://lab/colon@../m.onnx"])
def test_invalid_url(url):
    with pytest.raises(UsageError, match="owner/repository@revision"):
        histozoo.load(url)
