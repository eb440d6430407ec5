"""Linear discriminant analysis with shrinkage. scikit-learn's lacks the sample weights that balance the groups."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from pydantic import PositiveFloat

from histozoo import graph
from histozoo.contract.components import Classifier
from histozoo.utils.parallel import single_threaded_maths

if TYPE_CHECKING:
    import numpy as np

    from histozoo.contract.fitting import FitContext, Fitted, FloatArray, Fold, IntArray, TrainingData

SHRINKAGES = (3.0, 1.0, 0.3, 0.1, 0.01)


class Discriminant(Classifier):
    """Linear discriminant analysis on standardised features, with balanced classes and groups."""

    name = "lda"

    shrinkage: PositiveFloat | None = None
    """The regularisation added to the covariance diagonal. By default chosen from 0.01 to 3 by cross-validation."""

    def fit(self, data: TrainingData, context: FitContext) -> Fitted:
        import numpy as np

        from histozoo.contract.fitting import Fitted

        features, labels = data.arrays()
        shrinkages = [self.shrinkage] if self.shrinkage else SHRINKAGES

        def validate_fold(fold: Fold) -> np.ndarray:
            rows = fold.training
            mean, coefficients = fit_discriminants(features[rows], labels[rows], data.weights(rows), shrinkages)
            return np.stack(
                [(features[fold.validation] - mean) @ weights + bias for weights, bias in coefficients], axis=1
            )

        scores = data.out_of_fold(validate_fold, context, "Tuning the discriminant")
        best_index = max(range(len(shrinkages)), key=lambda index: data.balanced_accuracy(scores[:, index]))
        with single_threaded_maths():
            mean, ((weights, bias),) = fit_discriminants(
                features, labels, data.weights(data.rows), [shrinkages[best_index]]
            )
        return Fitted(
            graph.trace(lambda values: (values - mean) @ weights + bias, data.shape),
            held_out=data.held_out(scores[:, best_index]),
            notes={"shrinkage": shrinkages[best_index]},
        )


def fit_discriminants(
    features: FloatArray, labels: IntArray, sample_weights: np.ndarray, shrinkages: Sequence[float]
) -> tuple[FloatArray, list[tuple[np.ndarray, np.ndarray]]]:
    """Return the feature mean to subtract, and (weights, bias) for each of `shrinkages`, from one decomposition."""
    import numpy as np

    # scikit-learn's scaler accumulates in float64, which takes longer than the rest of the fit.
    row_weights = (sample_weights / sample_weights.sum()).astype(np.float32)
    standardised_features = features - features[0]  # exactly 0 for a constant feature
    offset = row_weights @ standardised_features
    standardised_features -= offset
    deviation = np.sqrt(row_weights @ np.square(standardised_features))
    deviation[deviation == 0] = 1
    standardised_features /= deviation
    class_memberships = np.eye(labels.max() + 1)[labels] * sample_weights[:, None]
    class_means = (class_memberships / class_memberships.sum(axis=0)).T.astype(np.float32) @ standardised_features
    residuals = standardised_features
    residuals -= class_means[labels]
    residuals *= np.sqrt(row_weights)[:, None]
    if len(residuals) < residuals.shape[1]:
        _, singular_values, eigenvectors = np.linalg.svd(residuals, full_matrices=False)
        eigenvalues = np.square(singular_values)
        eigenvectors = eigenvectors.T
    else:
        eigenvalues, eigenvectors = np.linalg.eigh(residuals.T @ residuals)
    projected_means = eigenvectors.T @ class_means.T
    coefficients = []
    for shrinkage in shrinkages:
        # Outside the span of the eigenvectors, the covariance equals the shrinkage.
        directions = (
            class_means.T - eigenvectors @ (projected_means * (eigenvalues / (eigenvalues + shrinkage))[:, None])
        ) / shrinkage
        coefficients.append((directions / deviation[:, None], -0.5 * (class_means.T * directions).sum(axis=0)))
    return features[0] + offset, coefficients
