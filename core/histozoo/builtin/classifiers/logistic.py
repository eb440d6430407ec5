"""Multinomial logistic regression."""

import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from pydantic import PositiveFloat

from histozoo import graph
from histozoo.contract.components import Classifier
from histozoo.utils.parallel import single_threaded_maths

if TYPE_CHECKING:
    from histozoo.contract.fitting import FitContext, Fitted, Fold, IntArray, TrainingData

COSTS = (0.001, 0.01, 0.1, 1.0, 10.0)


class LogisticRegression(Classifier):
    """Logistic regression on standardised features, with balanced classes and groups."""

    name = "logistic"

    cost: PositiveFloat | None = None
    """The inverse strength of the L2 penalty. By default chosen from 0.001 to 10 by cross-validation."""

    def fit(self, data: TrainingData, context: FitContext) -> Fitted:
        import numpy as np
        from sklearn import linear_model, pipeline, preprocessing
        from sklearn.exceptions import ConvergenceWarning

        from histozoo.contract.fitting import Fitted

        features, labels = data.arrays()
        costs = [self.cost] if self.cost else COSTS

        def iter_regularisation_path(rows: IntArray, costs: Sequence[float]) -> Iterator[pipeline.Pipeline]:
            # Each fit is warm-started from the previous cost's solution, which saves most of the iterations.
            regression = linear_model.LogisticRegression(max_iter=200, warm_start=True)
            estimator = pipeline.make_pipeline(preprocessing.StandardScaler(), regression)
            for cost in costs:
                regression.set_params(alpha=1 / cost)
                yield estimator.fit(features[rows], labels[rows], logisticregression__sample_weight=data.weights(rows))

        def validate_fold(fold: Fold) -> np.ndarray:
            scores = np.zeros((len(fold.validation), len(costs), len(data.class_names)))
            for index, estimator in enumerate(iter_regularisation_path(fold.training, costs)):
                decisions = estimator.decision_function(features[fold.validation]).reshape(len(scores), -1)
                scores[:, index, -decisions.shape[1] :] = decisions
            return scores

        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            scores = data.out_of_fold(validate_fold, context, "Tuning logistic regression")
            best_index = max(range(len(costs)), key=lambda index: data.balanced_accuracy(scores[:, index]))
            with single_threaded_maths():
                *_, final_estimator = iter_regularisation_path(data.rows, costs[: best_index + 1])
        return Fitted(
            graph.from_sklearn(final_estimator),
            held_out=data.held_out(scores[:, best_index]),
            notes={"cost": costs[best_index]},
        )
