"""Extractors' graphs on disk, since converting a network can take longer than running it over a slide."""

import hashlib
from collections.abc import Callable
from contextlib import suppress

import onnx
from google.protobuf.message import DecodeError

from histozoo.contract.components import DenseExtractor, FeatureExtractor
from histozoo.contract.kinds import PatchShape
from histozoo.graph.feature_maps import check_map_shapes
from histozoo.utils.files import get_cache_directory, write_atomically
from histozoo.utils.provenance import compute_core_digest, compute_plugin_digest, format_library_versions

MAX_CACHED_GRAPHS = 4  # each may have 2 GB


def load_or_build_graph(extractor: FeatureExtractor, patch: PatchShape) -> onnx.ModelProto:
    return _load_or_build(extractor, extractor.graph, patch)


def load_or_build_dense_graph(extractor: DenseExtractor, window: PatchShape) -> onnx.ModelProto:
    """Return the dense graph of `extractor`. Raise `HistozooError` if its outputs do not match its layout."""
    network = _load_or_build(extractor, extractor.build_dense_graph, window)
    check_map_shapes(network, extractor.get_layout().strides, window, extractor.name)
    return network


def _load_or_build(
    extractor: FeatureExtractor, build_graph: Callable[[PatchShape], onnx.ModelProto], patch: PatchShape
) -> onnx.ModelProto:
    weights = extractor.weights_digest()
    if weights is None:
        return build_graph(patch)
    key = (
        f"{compute_core_digest()} {compute_plugin_digest(extractor)} "
        f"{format_library_versions()} {extractor!r} {build_graph.__name__} {patch} {weights}"
    )
    path = get_cache_directory("graphs") / f"{hashlib.sha256(key.encode()).hexdigest()}.onnx"
    with suppress(OSError, DecodeError):
        cached_network = onnx.load_from_string(path.read_bytes())
        if cached_network.opset_import:  # the last field, which a truncated file lacks
            path.touch()
            return cached_network
    network = build_graph(patch)
    with suppress(OSError):  # a full disk, or another run that trims
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(network.SerializeToString())
        for old_path in sorted(path.parent.glob("[!.]*"), key=lambda entry: -entry.stat().st_mtime)[MAX_CACHED_GRAPHS:]:
            old_path.unlink()
    return network
