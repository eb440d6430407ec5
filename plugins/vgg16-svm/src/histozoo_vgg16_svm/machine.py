"""One-versus-one support vector machines, in NumPy and as a graph."""

from dataclasses import dataclass

import numpy as np
from histozoo import graph
from sklearn.svm import SVC


def compute_similarities(values: np.ndarray, vectors: np.ndarray, is_rbf: bool) -> np.ndarray:
    """Return the negative squared distances (if `is_rbf`) or dot products, `[values, vectors]`.

    One float32 matrix product is many times faster than libsvm's kernel computation.
    """
    similarities = values @ vectors.T
    if is_rbf:
        similarities *= 2
        similarities -= np.square(values).sum(axis=1)[:, None]
        similarities -= np.square(vectors).sum(axis=1)
    return similarities


def apply_kernel(similarities: np.ndarray, gamma: float | None) -> np.ndarray:
    """Return the RBF kernel of `similarities`, or the linear kernel if `gamma` is None."""
    if not gamma:
        return similarities
    exponents = similarities * gamma
    return np.exp(exponents, out=exponents)


@dataclass(frozen=True)
class OneVsOneSVM:
    """A support vector machine for each pair of classes.

    The decision value of class i against j is the weighted kernel sum over i's support vectors, minus that over j's,
    plus a bias.
    """

    support_rows: list[np.ndarray]
    """For each class, the indices of the training rows that are its support vectors."""
    weights: list[np.ndarray]
    """For each class, the weights of its support vectors against each other class, `[support vectors, classes]`."""
    bias: np.ndarray
    """The antisymmetric biases, `[classes, classes]`."""

    @classmethod
    def fit(cls, gram_matrix: np.ndarray, labels: np.ndarray, weights: np.ndarray, cost: float) -> OneVsOneSVM:
        """Fit on `gram_matrix`, the kernel of all pairs of training rows, with row `weights` and penalty `cost`."""
        estimator = SVC(C=cost, kernel="precomputed", cache_size=50).fit(gram_matrix, labels, weights)
        class_count = len(estimator.classes_)
        class_ends = np.cumsum(estimator.n_support_)[:-1]
        bias = np.zeros((class_count, class_count), np.float32)
        # With two classes, scikit-learn negates the decision values.
        bias[np.triu_indices(class_count, 1)] = estimator.intercept_ * (-1 if class_count == 2 else 1)
        coefficients_by_class = np.split(np.abs(estimator.dual_coef_.T).astype(np.float32), class_ends)
        return cls(
            np.split(estimator.support_, class_ends),
            [np.insert(class_weights, label, 0, axis=1) for label, class_weights in enumerate(coefficients_by_class)],
            bias - bias.T,
        )

    def compute_decisions(self, kernels: np.ndarray) -> np.ndarray:
        """Return the decision values, `[N, classes, classes]`, from `kernels`, `[N, training rows]`."""
        contributions = np.stack(
            [
                kernels[:, rows] @ class_weights
                for rows, class_weights in zip(self.support_rows, self.weights, strict=True)
            ],
            axis=1,
        )
        return contributions - contributions.transpose(0, 2, 1) + self.bias

    def build_decision_graph(
        self, values: graph.Array, training_features: np.ndarray, gamma: float | None
    ) -> graph.Array:
        """Return the decision values, `[N, classes, classes]`, of the features `values` as a graph array."""
        if not gamma:
            slopes = np.stack(
                [
                    training_features[rows].T @ class_weights
                    for rows, class_weights in zip(self.support_rows, self.weights, strict=True)
                ],
                1,
            )
            slopes = (slopes - slopes.transpose(0, 2, 1)).reshape(len(slopes), -1)
            return (values @ slopes).reshape(*self.bias.shape) + self.bias
        vectors = training_features[np.concatenate(self.support_rows)]
        class_ends = np.cumsum([len(rows) for rows in self.support_rows])
        squared_distances = (values @ (-2 * vectors.T) + np.square(vectors).sum(axis=1)) + values.square().sum(1)
        kernels = (squared_distances.clip(0) * -gamma).exp()
        # The contributions can reach 1000 while their difference is about 1, which loses precision in float32.
        # So the kernels are centred, and the weights of their mean are subtracted beforehand in float64.
        kernel_mean = kernels.mean(1)
        weight_totals = np.array([class_weights.sum(axis=0, dtype=np.float64) for class_weights in self.weights])
        kernels = kernels - kernel_mean
        parts = zip(class_ends.tolist(), self.weights, strict=True)
        contributions = graph.concatenate(
            [kernels[:, end - len(class_weights) : end] @ class_weights for end, class_weights in parts]
        )
        contributions = contributions.reshape(*self.bias.shape)
        offsets = kernel_mean @ (weight_totals - weight_totals.T).reshape(1, -1) + self.bias.ravel()
        return contributions - contributions.transpose(0, 2, 1) + offsets.reshape(*self.bias.shape)
