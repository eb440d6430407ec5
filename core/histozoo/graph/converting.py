"""Convert torch modules and scikit-learn estimators to ONNX graphs."""

import logging
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from onnx import ModelProto

from histozoo.graph.array import Array
from histozoo.graph.building import IR_VERSION, OPSET, chain, trace
from histozoo.utils.threads import limit_threads

if TYPE_CHECKING:
    import torch


def from_torch(module: torch.nn.Module, shape: Sequence[int]) -> ModelProto:
    """Convert a torch module to a graph. This requires the `onnxscript` package.

    Parameters
    ----------
    module : torch.nn.Module
        The module. It is moved to the CPU and switched to evaluation mode.
    shape : list of int
        The shape of its float32 input `[N, *shape]`, without the batch axis.

    Returns
    -------
    onnx.ModelProto
        The graph, with a dynamic batch size.

    Examples
    --------
    >>> from histozoo import graph
    >>> import torch
    >>> graph.feature_shape(graph.from_torch(torch.nn.Linear(5, 2), [5]))
    (2,)
    """
    import torch

    # The exporter warns about its own internals, which users cannot act on.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(), limit_threads():
        warnings.filterwarnings("ignore", module=r"(?!histozoo)")
        program = torch.onnx.export(
            module.cpu().eval(),
            (torch.zeros(2, *shape),),
            dynamic_shapes=({0: torch.export.Dim("N")},),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model = chain(program.model_proto)
    model.ir_version = IR_VERSION
    return model


def from_sklearn(estimator: Any) -> ModelProto:
    """Convert a scikit-learn classifier to a graph.

    Supports linear classifiers, `MLPClassifier`, and pipelines with `StandardScaler` or `PCA` before them.
    skl2onnx supports more estimators, but emits operators that OpenCV cannot run.

    Parameters
    ----------
    estimator : classifier or Pipeline
        A fitted estimator.

    Returns
    -------
    onnx.ModelProto
        The graph from feature vectors to class scores.

    Examples
    --------
    >>> from histozoo import graph
    >>> from sklearn.linear_model import LogisticRegression
    >>> estimator = LogisticRegression().fit([[0], [1], [2]], ["a", "b", "c"])
    >>> graph.feature_shape(graph.from_sklearn(estimator))
    (3,)
    """
    return trace(lambda features: _apply_estimator(estimator, features), [estimator.n_features_in_])


def _apply_estimator(estimator: Any, values: Array) -> Array:
    from sklearn.decomposition import PCA
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
    from sklearn.linear_model import LogisticRegression, LogisticRegressionCV, RidgeClassifier, SGDClassifier
    from sklearn.neural_network import MLPClassifier
    from sklearn.pipeline import Pipeline
    from sklearn.preprocessing import StandardScaler
    from sklearn.svm import LinearSVC

    match estimator:
        case Pipeline():
            for _, step in estimator.steps:
                values = _apply_estimator(step, values)
            return values
        case StandardScaler():
            centred_values = values - estimator.mean_ if estimator.with_mean else values
            return centred_values / estimator.scale_ if estimator.with_std else centred_values
        case PCA():
            scale = np.sqrt(estimator.explained_variance_) if estimator.whiten else 1
            return (values - estimator.mean_) @ (estimator.components_.T / scale)
        case MLPClassifier(activation="relu" | "logistic"):
            for weights, bias in zip(estimator.coefs_[:-1], estimator.intercepts_[:-1], strict=True):
                values = values @ weights + bias
                values = values.relu() if estimator.activation == "relu" else values.sigmoid()
            return _compute_class_scores(values, estimator.coefs_[-1], estimator.intercepts_[-1])
        case (
            LogisticRegression()
            | LogisticRegressionCV()
            | LinearDiscriminantAnalysis()
            | LinearSVC()
            | RidgeClassifier()
            | SGDClassifier()
        ):
            return _compute_class_scores(values, np.atleast_2d(estimator.coef_).T, estimator.intercept_)
    raise TypeError(f"from_sklearn cannot convert {estimator!r}. Write its formula with `graph.trace`.")


def _compute_class_scores(values: Array, weights: np.ndarray, bias: np.ndarray) -> Array:
    # A binary classifier in scikit-learn stores only the second class's score. The first class's score is 0.
    class_factors = np.array([0, 1]) if weights.shape[1] == 1 else 1
    return values @ (weights * class_factors) + bias * class_factors
