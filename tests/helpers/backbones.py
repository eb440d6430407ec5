"""Small networks with random weights that are deep and wide enough to count as learned backbones."""

import histozoo
import numpy as np
import spox.opset.ai.onnx.v18 as op
from histozoo import graph

SIZE_PX = 32
WIDTH = 32
TOKEN_COUNT = 16
HEAD_COUNT = 2


def make_weights(rng, *shape, fan_in):
    return rng.normal(0, np.sqrt(2 / fan_in), shape).astype(np.float32)


def apply_convolutions(images, gain=1):
    """Return six layers of `images`. The activations between the first and the last are `gain` times as large."""
    rng = np.random.default_rng(0)
    values = (images / 255).var
    for input_width, factor in zip([3] + [WIDTH] * 5, [1, gain, 1, 1, 1, 1 / gain], strict=True):
        kernel = make_weights(rng, WIDTH, input_width, 3, 3, fan_in=9 * input_width) * factor
        values = op.relu(op.conv(values, graph.constant(kernel), pads=[1] * 4))
        # On a CPU, ONNX Runtime rounds activations to float16 only for operators that move data.
        values = (
            graph.Array(values).transpose(0, 1, 3, 2).reshape(WIDTH, SIZE_PX**2).reshape(WIDTH, SIZE_PX, SIZE_PX).var
        )
    return graph.Array(values)


def compute_cnn_features(images, gain=1):
    return apply_convolutions(images, gain).mean((2, 3)).flatten()


def compute_transformer_features(images):
    rng = np.random.default_rng(0)
    head_size = WIDTH // HEAD_COUNT

    def project(tokens):
        return tokens @ make_weights(rng, tokens.shape[-1], WIDTH, fan_in=2 * tokens.shape[-1])

    tokens = project((images / 255 - 0.5).reshape(TOKEN_COUNT, 3 * SIZE_PX**2 // TOKEN_COUNT))
    for _ in range(3):
        query, key, value = (project(tokens).reshape(TOKEN_COUNT, HEAD_COUNT, head_size) for _ in range(3))
        logits = (query.transpose(0, 2, 1, 3) * 0.7) @ key.transpose(0, 2, 3, 1) / 2
        heads = logits.softmax() @ value.transpose(0, 2, 1, 3)
        tokens = tokens + project(heads.transpose(0, 2, 1, 3).reshape(TOKEN_COUNT, WIDTH))
    return tokens.mean((1,)).flatten()


def build_network(compute_features):
    """Return the graph of `compute_features`, followed by a linear classifier that is as wide as a layer."""
    weights = make_weights(np.random.default_rng(1), WIDTH, WIDTH, fan_in=WIDTH)
    return graph.trace(lambda images: compute_features(images) @ weights, (3, SIZE_PX, SIZE_PX))


def write_backbone_model(directory, compute_features=compute_cnn_features):
    (directory / "backbone-net.onnx").write_bytes(build_network(compute_features).SerializeToString())
    classes = [f"class{index}" for index in range(WIDTH)]
    histozoo.wrap(directory / "backbone-net.onnx", directory / "backbone.onnx", classes=classes, mpp=0.5, logits=True)
    return directory / "backbone.onnx"
