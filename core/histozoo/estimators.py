"""Extractors as scikit-learn transformers, and methods as classifiers."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from histozoo import graph
from histozoo.contract.kinds import PatchShape
from histozoo.datasets.loaders.arrays import ImagesLike, build_array_patches, to_pixels
from histozoo.extraction.tabular import create_tabular_extractor, flatten_feature_names
from histozoo.model.runner import Runner
from histozoo.options.commands import TrainOptions
from histozoo.tasks.selection import choose_task
from histozoo.training.train import train_and_save
from histozoo.utils.files import StrPath, check_output_file, write_atomically
from histozoo.utils.geometry import Size
from histozoo.utils.parallel import ordered_map
from histozoo.utils.progress import Monitor
from histozoo.zoo.registry import Registry


class ExtractorTransformer(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """An extractor as a scikit-learn transformer.

    It takes uint8 `[N, H, W, 3]` patches, or paths of images. `fit` learns only their size.

    Parameters
    ----------
    extractor : str
        The name of an installed extractor.
    settings : mapping
        Values for its settings.

    Returns
    -------
    ExtractorTransformer
        After `fit`, `transform` returns `[N, features]`, and `get_feature_names_out` returns the column names.

    Examples
    --------
    >>> patches, _ = histozoo.testing.sample_patches()
    >>> transformer = histozoo.ExtractorTransformer("haralick")
    >>> transformer.fit_transform(patches).shape == (24, len(transformer.get_feature_names_out()))
    True
    """

    def __init__(self, extractor: str, settings: Mapping[str, object] | None = None) -> None:
        self.extractor = extractor
        self.settings = settings

    def fit(self, X: ImagesLike, y: object = None) -> Self:
        extractor = create_tabular_extractor(self.extractor, self.settings)
        patch_shape = PatchShape(3, *to_pixels(X).shape[1:3])
        model = extractor.graph(patch_shape)
        feature_shape = graph.feature_shape(model)
        self.onnx_ = model.SerializeToString()
        self.size_ = patch_shape[1:]
        self.names_ = flatten_feature_names(extractor.get_column_names(patch_shape, feature_shape[-1]), feature_shape)
        return self

    def transform(self, X: ImagesLike) -> NDArray[np.float32]:
        check_is_fitted(self)
        return _run_model(self.onnx_, self.size_, X).reshape(-1, len(self.names_))

    def get_feature_names_out(self, input_features: object = None) -> NDArray[np.object_]:
        check_is_fitted(self)
        return np.array(self.names_, object)


class MethodClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A method as a scikit-learn classifier, on uint8 `[N, H, W, 3]` patches or on paths of images.

    Parameters
    ----------
    method : str
        The name of an installed method, or `extractor+classifier`.
    settings : mapping
        Values for its settings.
    mpp : float
        The pixel size of the patches, in um/px.
    seed : int
        The random seed for training.

    Returns
    -------
    MethodClassifier
        After `fit`, `predict` returns classes, `predict_proba` `[N, classes]`, and `save` writes the model file.

    Examples
    --------
    >>> patches, labels = histozoo.testing.sample_patches()
    >>> classifier = histozoo.MethodClassifier("haralick+lda").fit(patches, labels)
    >>> classifier.predict_proba(patches).shape
    (24, 2)
    """

    def __init__(
        self, method: str, settings: Mapping[str, object] | None = None, mpp: float | None = None, seed: int = 0
    ) -> None:
        self.method = method
        self.settings = settings
        self.mpp = mpp
        self.seed = seed

    def fit(self, X: ImagesLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Train the method. `groups` gives each patch's patient or slide, which then stays in one inner fold."""
        options = TrainOptions(
            method=self.method, folds=0, optimize=False, mpp=self.mpp, seed=self.seed, monitor=Monitor(quiet=True)
        )
        config = Registry().configure_method(self.method, self.settings)
        classes, labels = np.unique(np.ravel(y), return_inverse=True)
        if len(classes) < 2:
            raise ValueError("y holds only one class. Training needs two or more.")
        patches = build_array_patches(to_pixels(X), labels, list(map(str, classes)), groups, self.mpp)
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "model.onnx")
            self.card_ = train_and_save(patches, path, config, choose_task(), options)
            self.onnx_ = path.read_bytes()
            self.classes_ = classes
        return self

    def predict_proba(self, X: ImagesLike) -> NDArray[np.float32]:
        check_is_fitted(self)
        return _run_model(self.onnx_, self.card_.patch.size, X)

    def predict(self, X: ImagesLike) -> NDArray[Any]:
        class_indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[class_indices]

    def save(self, path: StrPath) -> None:
        """Write the model file, as `train` does."""
        check_is_fitted(self)
        check_output_file(Path(path))
        with write_atomically(Path(path)) as temporary_path:
            temporary_path.write_bytes(self.onnx_)


def _run_model(model: bytes, patch_size: Size, images: ImagesLike) -> NDArray[np.float32]:
    pixels = to_pixels(images)
    runner = Runner(model)
    if pixels.shape[1:3] != patch_size:
        raise ValueError(f"The estimator was fitted on patches of {patch_size} px, but X has {pixels.shape[1:3]} px.")
    batches = np.split(pixels, range(runner.batch_size, len(pixels), runner.batch_size))
    return np.concatenate([outputs[0] for outputs in ordered_map(runner.run_patches, batches)])
