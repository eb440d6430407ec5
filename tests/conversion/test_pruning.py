"""`optimize --prune`."""

import histozoo
import numpy as np
import onnx
import pytest
import spox.opset.ai.onnx.v18 as op
from helpers.data import KATHER_MPP, SLIDE_PATTERN
from histozoo import HistozooError, graph
from histozoo.conversion import pruning
from histozoo.conversion.truncation import list_cuts, truncate_network
from histozoo.model.runner import Runner

DATA_OPTIONS = {"mpp": KATHER_MPP, "group": SLIDE_PATTERN}


def run_graph(content, images):
    return Runner(content).run_batched(images)[0]


@pytest.mark.parametrize("opset", [13, 18, 20])
def test_convolution_cuts_give_mean_activations_and_costs(opset):
    rng = np.random.default_rng(0)
    kernels = [rng.normal(size=(64, channel_count, 1, 1)) for channel_count in (64, 64)]

    def forward(images):
        first = op.relu(op.conv(images.var, graph.constant(kernels[0])))
        return graph.Array(op.relu(op.conv(first, graph.constant(kernels[1]))))

    def forward_with_stride(images):
        return graph.Array(
            op.conv(forward(images).var, graph.constant(rng.normal(size=(512, 64, 1, 1))), strides=[2, 2])
        )

    model = graph.trace(forward_with_stride, [64, 8, 8])
    model.opset_import[0].version = opset
    content = model.SerializeToString()
    cuts = list_cuts(content)
    assert [(cut.is_downscaled, cut.cost_fraction) for cut in cuts] == [(True, 1 / 8), (True, 1 / 4), (False, 1 / 2)]
    images = rng.normal(size=(2, 64, 8, 8))
    for cut, maps in ((cuts[0], images.reshape(2, 64, 4, 2, 4, 2).mean(axis=(3, 5))), (cuts[2], images)):
        for kernel in kernels:
            maps = np.einsum("oi,nihw->nohw", kernel[..., 0, 0], maps).clip(0)
        actual = run_graph(truncate_network(content, [cut]).serialised_graph, images)
        np.testing.assert_allclose(actual, maps.mean(axis=(2, 3)), atol=1e-3)


def test_transformer_cuts_give_mean_normalised_tokens():
    rng = np.random.default_rng(0)
    matrices = rng.normal(size=(8, 16, 16))

    def normalise(tokens):
        return graph.Array(op.layer_normalization(tokens.var, graph.constant(np.ones(16)))[0])

    def forward(images):
        tokens = images.reshape(6, 16)
        for matrix in matrices:
            tokens = tokens + normalise(tokens) @ matrix
        return normalise(tokens).flatten()

    content = graph.trace(forward, [3, 4, 8]).SerializeToString()
    cuts = list_cuts(content)
    assert [cut.cost_fraction for cut in cuts] == [0.25, 0.5, 0.75]
    images = rng.normal(size=(2, 3, 4, 8))
    tokens = images.reshape(2, 6, 16)
    for matrix in matrices[:5]:
        normalised_tokens = (tokens - tokens.mean(2, keepdims=True)) / tokens.std(2, keepdims=True)
        tokens = tokens + normalised_tokens @ matrix
    actual = run_graph(truncate_network(content, cuts).serialised_graph, images)
    np.testing.assert_allclose(actual[:, 16:32], normalised_tokens.mean(1), atol=1e-3)


def test_selected_cut_is_cheapest_without_loss():
    accuracies = {"cheap": 0.799, "middle": 0.8, "costly": 0.9}
    assert [pruning.select_cut(accuracies, accuracy) for accuracy in (0.8, 0.91)] == ["middle", None]


@pytest.mark.slow
def test_pruned_model_runs_and_claims_no_selected_score(tiles, tmp_path, monkeypatch):
    model = tmp_path / "m.onnx"
    output = tmp_path / "pruned.onnx"
    options = {"settings": {"blocks": "1,2"}, "model_mpp": 2, "stain_augmentation": "never", "organ": "colon"}
    original = histozoo.train(tiles, model, method="vgg16+lda", **options, **DATA_OPTIONS)
    with pytest.raises(HistozooError, match="no patient or slide groups"):
        histozoo.optimize(model, tiles, output, prune=True, mpp=KATHER_MPP, group="none")
    monkeypatch.setattr(pruning, "cross_validate_features", lambda *arguments: 0.0)
    with pytest.raises(HistozooError, match="No pruned network is as accurate"):
        histozoo.optimize(model, tiles, output, prune=True, **DATA_OPTIONS)
    assert not output.exists()

    monkeypatch.undo()
    monkeypatch.setattr(pruning, "select_cut", lambda accuracies, _: next(iter(accuracies)))
    card = histozoo.optimize(model, tiles, output, prune=True, **DATA_OPTIONS)
    assert card == histozoo.info(output)
    assert card.training["pruning"]["original_accuracy"] == original.scores.accuracy
    assert (card.scores, card.organ, card.patch) == (None, "colon", original.patch)
    assert [node.op_type for node in onnx.load(output).graph.node].count("Conv") == 2
    paths = sorted(tiles.glob("*/*"))
    classes = histozoo.predict(output, paths, mpp=KATHER_MPP).classes
    assert np.mean([name == path.parent.name for name, path in zip(classes, paths, strict=True)]) > 0.85
    assert histozoo.export(output, tmp_path / "qupath", to="qupath")
    with pytest.raises(HistozooError, match="so they cannot test it"):
        histozoo.optimize(output, tiles, tmp_path / "again.onnx", prune=True, **DATA_OPTIONS)
