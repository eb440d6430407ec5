"""Small ONNX networks, as other programs export them."""

import numpy as np
import onnx
import onnx.parser

MEAN_POOLING_BODY = "p = GlobalAveragePool(x) y = Flatten(p)"


def write_network_from_text(path, body, inputs="float[N,3,8,8] x", outputs="float[N,3] y", opset=13, **weights):
    """Write a network in ONNX's text syntax, with `weights` as float32 initializers, and return `path`."""
    header = f'<ir_version: 7, opset_import: ["" : {opset}, "ai.onnx.ml" : 1]> net ({inputs}) => ({outputs})'
    network = onnx.parser.parse_model(f"{header} {{ {body} }}")
    if "ai.onnx.ml" not in body:
        del network.opset_import[1]
    for name, values in weights.items():
        network.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(values, np.float32), name))
    onnx.save(network, path)
    return path


def write_segmentation_network(path, class_count=3, padding=2, upsample=True, tail="y = Identity(s)", **options):
    """Write a network with a total stride of 4 and a receptive field of 24 px. `tail` takes its logits `s`."""
    rng = np.random.default_rng(0)
    pads = f"pads = [{padding}, {padding}, {padding}, {padding}]"
    head = "ConvTranspose<strides = [4, 4]>(b, w4)" if upsample else "Conv(b, w3)"
    body = f"""
        a = Conv<{pads}>(x, w1) t = Tanh(a) p = MaxPool<kernel_shape = [4, 4], strides = [4, 4]>(t)
        b = Conv<{pads}>(p, w2) s = {head} {tail}"""
    first_kernel = rng.normal(0, 0.3, (4, 3, 5, 5))
    weights = {
        "w1": first_kernel - first_kernel.mean(axis=(1, 2, 3), keepdims=True),
        "w2": rng.normal(0, 0.2, (4, 4, 5, 5)),
        "w3": rng.normal(size=(class_count, 4, 1, 1)),
        "w4": rng.normal(size=(4, class_count, 4, 4)),
    }
    return write_network_from_text(path, body, "float[N,3,H,W] x", "float[N,?,?,?] y", **options, **weights)
