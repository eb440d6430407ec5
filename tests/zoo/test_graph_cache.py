"""The graph cache builds an extractor's graph once, and rebuilds it when the weights, settings or size change."""

from pathlib import Path

import pytest
from histozoo import DenseExtractor, DenseLayout, FeatureExtractor, HistozooError, PatchShape, graph
from histozoo.extraction.graph_cache import MAX_CACHED_GRAPHS, load_or_build_dense_graph, load_or_build_graph
from histozoo_timm import TimmBackbone

BUILD_LOG = []


class ScalingExtractor(FeatureExtractor):
    name = "scaled"
    file: Path
    power: int = 1

    def graph(self, patch):
        factor = int(self.file.read_text()) ** self.power
        BUILD_LOG.append(factor)
        return graph.trace(lambda pixels: pixels.flatten() * factor, patch)

    def weights_digest(self):
        return self.file.read_text()


def test_graph_cache_keyed_by_weights_settings_and_size(tmp_path, monkeypatch):
    monkeypatch.setenv("HISTOZOO_CACHE", str(tmp_path))
    weights_path = tmp_path / "weights"
    weights_path.write_text("2")
    extractor = ScalingExtractor(file=weights_path)
    patch = PatchShape(3, 2, 2)
    assert load_or_build_graph(extractor, patch) == load_or_build_graph(extractor, patch)
    next((tmp_path / "graphs").iterdir()).write_bytes(b"")
    load_or_build_graph(extractor, patch)
    weights_path.write_text("3")
    for variant, size in (
        (extractor, 2),
        (ScalingExtractor(file=weights_path, power=2), 2),
        (extractor, 4),
        (extractor, 5),
    ):
        load_or_build_graph(variant, PatchShape(3, size, size))
    assert BUILD_LOG == [2, 2, 3, 9, 3, 3]
    assert len(list((tmp_path / "graphs").iterdir())) == MAX_CACHED_GRAPHS


class SubsamplingExtractor(DenseExtractor):
    name = "subsampled"
    strides: tuple[int, ...] = (2,)

    def get_layout(self):
        return DenseLayout(self.strides, 0)

    def build_dense_graph(self, window):
        return graph.trace(lambda images: images[:, :, ::2, ::2], window)

    def weights_digest(self):
        return ""


def test_dense_graph_cached_apart_from_pooled_graph(tmp_path, monkeypatch):
    monkeypatch.setenv("HISTOZOO_CACHE", str(tmp_path))
    window = PatchShape(3, 4, 8)
    assert graph.feature_shape(load_or_build_graph(SubsamplingExtractor(), window)) == (3,)
    network = load_or_build_dense_graph(SubsamplingExtractor(), window)
    assert graph.feature_shape(network) == (3, 2, 4)
    monkeypatch.setattr(graph, "trace", None)
    assert load_or_build_dense_graph(SubsamplingExtractor(), window) == network


@pytest.mark.parametrize("strides", [(4,), (2, 4), (4, 2), (2, 3), ()])
def test_maps_that_differ_from_layout_rejected(strides):
    with pytest.raises(HistozooError, match="subsampled declares the strides"):
        load_or_build_dense_graph(SubsamplingExtractor(strides=strides), PatchShape(3, 12, 12))


def test_timm_digest_tracks_directory_files(tmp_path):
    digests = set()
    for name in ("config.json", "model.safetensors", "preprocessor_config.json") * 2:
        (tmp_path / name).write_text(str(len(digests)))
        digests.add(TimmBackbone(backbone=str(tmp_path)).weights_digest())
    assert len(digests) == 6
