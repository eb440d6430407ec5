"""The conformance checks of a method."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from histozoo import graph
from histozoo.contract.components import FeatureExtractor
from histozoo.contract.kinds import Kind, PatchShape
from histozoo.extraction.features import RANK_BY_KIND
from histozoo.model.card import OUTPUT_NAMES
from histozoo.model.saving import save_model
from histozoo.testing.check import Check, are_close, assert_condition, assert_light_import
from histozoo.testing.dense import DENSE_CHECK_FUNCTIONS
from histozoo.testing.opencv import is_qupath_opencv_installed, run_in_opencv
from histozoo.testing.subject import MethodUnderTest, make_flat_patches, run_graph
from histozoo.utils.files import StrPath
from histozoo.zoo.loading import load

OPENCV_TOLERANCE = 5e-3


def checks(
    method: str, settings: Mapping[str, object] | None = None, *, size: int = 32, opencv: Sequence[StrPath] = ()
) -> list[Check]:
    """Return the conformance checks of an installed method. Those of feature maps apply only to a dense extractor.

    Parameters
    ----------
    method : str
        The method's name, or `extractor+classifier`.
    settings : mapping
        Values for its settings, for example to make training faster.
    size : int
        The height and width of the patches, in px.
    opencv : sequence of paths
        Directories that contain `cv2` 4.10 or 4.11, whose outputs are compared with ONNX Runtime's. By default the
        installed OpenCV is used, if it has one of these versions.

    Returns
    -------
    list of Check
        Call each check to run it. A failing check raises an AssertionError that says what to change.

    Examples
    --------
    >>> check = histozoo.testing.checks("haralick+lda")[1]
    >>> str(check)
    'haralick+lda-shapes_and_names'
    """
    subject = MethodUnderTest(method, settings or {}, size, opencv)
    return [Check(method, function, subject) for function in CHECK_FUNCTIONS]


def check_light_import(subject: MethodUnderTest) -> None:
    config = subject.config
    registry = subject.registry
    providers = [
        registry.methods.providers.get(subject.method),
        registry.extractors.providers[config.extractor.name],
        registry.classifiers.providers[config.classifier.name],
    ]
    assert_light_import(registry, providers)


def check_shapes_and_names(subject: MethodUnderTest) -> None:
    _assert_feature_layout(subject.config.extractor, subject.extractor_graph, subject.patches[:3])
    shape = run_graph(subject.model_graph, subject.patches[:3]).shape
    assert_condition(shape == (3, 2), f"3 patches of 2 classes give scores of the shape {shape}, not (3, 2).")


def check_determinism(subject: MethodUnderTest) -> None:
    retrained = subject.train()
    assert_condition(
        are_close(
            run_graph(retrained.features.graph, subject.patches), run_graph(subject.extractor_graph, subject.patches)
        ),
        "the same settings give different features a second time. Seed all randomness in `graph`.",
    )
    assert_condition(
        are_close(run_graph(retrained.build_graph(), subject.patches), run_graph(subject.model_graph, subject.patches)),
        "the same data and seed give a different model. Seed all randomness in `fit` with `context.seed`.",
    )


def check_batch_invariance(subject: MethodUnderTest) -> None:
    patches = subject.patches[::6]
    for output_name, model in (("features", subject.extractor_graph), ("probabilities", subject.model_graph)):
        assert_condition(
            are_close(np.concatenate([run_graph(model, patch[None]) for patch in patches]), run_graph(model, patches)),
            f"a patch gets different {output_name} alone than in a batch. Do not reduce over the batch axis, and put "
            "torch modules into evaluation mode.",
        )


def check_order_invariance(subject: MethodUnderTest) -> None:
    patches = subject.patches[::6]
    for output_name, model in (("features", subject.extractor_graph), ("probabilities", subject.model_graph)):
        assert_condition(
            are_close(run_graph(model, patches[::-1])[::-1], run_graph(model, patches)),
            f"a patch's {output_name} depend on its position in the batch. Keep axis 0 separate when you reshape or "
            "transpose.",
        )


def check_flat_input(subject: MethodUnderTest) -> None:
    for name, patch in make_flat_patches(subject.patch_size_px).items():
        assert_condition(
            np.isfinite(run_graph(subject.extractor_graph, patch[None])).all(),
            f"a flat {name} patch gives NaN or infinity, although blank background is normal input. Guard each "
            "division and logarithm, for example with `.clip(1e-6)`.",
        )


def check_masks(subject: MethodUnderTest) -> None:
    size = subject.patch_size_px
    extractor = subject.config.extractor
    distance = np.hypot(*np.indices((size, size)) - size // 2)
    cell_masks = {"round": distance < size / 3, "one-pixel": distance < 1, "empty": distance < 0, "full": distance >= 0}
    masked_patches = [np.dstack([subject.patches[0], 255 * mask]) for mask in cell_masks.values()]
    cell_patches = np.stack(masked_patches).astype(np.uint8)
    try:
        model = extractor.graph(PatchShape(4, size, size))
        feature_batch = run_graph(model, cell_patches)
    except Exception as error:  # whatever the plugin's own code raises
        raise AssertionError(
            f"the extractor does not accept a cell mask as a fourth channel ({type(error).__name__}: {error}). "
            "`graph.rgb` returns the colour channels, and `graph.cell_mask` the mask."
        ) from error
    _assert_feature_layout(extractor, model, cell_patches)
    for name, features in zip(cell_masks, feature_batch, strict=True):
        assert_condition(
            np.isfinite(features).all(), f"a cell's {name} mask gives NaN or infinity. Guard the division by its area."
        )


def check_probabilities(subject: MethodUnderTest) -> None:
    noise = np.random.default_rng(0).integers(0, 256, subject.patches[:1].shape, np.uint8)
    patches = np.concatenate([subject.patches, noise, list(make_flat_patches(subject.patch_size_px).values())])
    outputs = run_graph(subject.model_graph, patches)
    invalid_rows = outputs[~np.isclose(outputs.sum(axis=1), 1, atol=1e-4)]
    assert_condition(
        not len(invalid_rows),
        f"a patch gets the probabilities {invalid_rows[:1].tolist()}, which do not sum to one. Class scores must be "
        "finite, even for out-of-distribution input.",
    )


def check_save_and_load(subject: MethodUnderTest) -> None:
    trained = subject.trained_model
    config = subject.config
    patches = trained.features.patches
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.onnx")
        save_model(path, [subject.model_graph], patches.spec, patches.class_names, method="", settings=config.settings)
        model = load(path)
    assert_condition(
        are_close(model.classify(subject.patches)[0], trained.predict(np.arange(len(subject.patches)))[0]),
        "the saved model gives different probabilities than it gave in training. Check `used_features`.",
    )
    card_settings: dict[str, Any] = model.card.settings
    for role, component in (("extractor", config.extractor), ("classifier", config.classifier)):
        values = {key: value for key, value in card_settings[role].items() if key != "name"}
        assert_condition(
            type(component).model_validate_json(json.dumps(values)) == component,
            f"the card stores {values}, which does not restore {component!r}. Every setting must survive JSON "
            "serialization.",
        )


def check_runs_in_qupath(subject: MethodUnderTest) -> None:
    model = graph.for_opencv(subject.model_graph)
    patches = np.concatenate([subject.patches[::6], [make_flat_patches(subject.patch_size_px)["white"]]])
    library_directories: Sequence[StrPath | None] = subject.opencv_directories
    if not library_directories and is_qupath_opencv_installed():
        library_directories = [None]  # the installed OpenCV
    for library_directory in library_directories:
        opencv_outputs = run_in_opencv(model, patches.transpose(0, 3, 1, 2), OUTPUT_NAMES[0], library_directory)
        max_difference = np.abs(opencv_outputs - run_graph(subject.model_graph, patches)).max()
        assert_condition(
            max_difference <= OPENCV_TOLERANCE,
            f"OpenCV's probabilities differ from ONNX Runtime's by up to {max_difference:.2g}. Before any binning, "
            "use only integer values below 2^24.",
        )


CHECK_FUNCTIONS = (
    check_light_import,
    check_shapes_and_names,
    check_determinism,
    check_batch_invariance,
    check_order_invariance,
    check_flat_input,
    check_masks,
    check_probabilities,
    check_save_and_load,
    check_runs_in_qupath,
    *DENSE_CHECK_FUNCTIONS,
)


def _assert_feature_layout(extractor: FeatureExtractor, model: Any, patches: np.ndarray) -> None:
    declared_shape = graph.feature_shape(model)
    features = run_graph(model, patches)
    assert_condition(
        features.shape == (len(patches), *declared_shape) and len(declared_shape) == RANK_BY_KIND[extractor.kind],
        f"{len(patches)} patches give features of the shape {features.shape}. The kind '{extractor.kind}' needs "
        f"{RANK_BY_KIND[extractor.kind]} axes of fixed size after the batch axis.",
    )
    feature_count = declared_shape[0 if extractor.kind is Kind.IMAGE else -1]
    names = extractor.get_column_names(PatchShape(patches.shape[3], *patches.shape[1:3]), feature_count)
    assert_condition(
        len(set(names)) == len(names) == feature_count,
        f"`feature_names` gives {len(set(names))} different names for {feature_count} features.",
    )
