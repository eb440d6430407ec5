"""A neural network with one hidden layer, which trains in a fraction of a second."""

import warnings
from typing import TYPE_CHECKING

from pydantic import PositiveInt

from histozoo import graph
from histozoo.contract.components import Classifier
from histozoo.utils.parallel import single_threaded_maths

if TYPE_CHECKING:
    from histozoo.contract.fitting import FitContext, Fitted, TrainingData

BATCH_SIZE = 256


class ShallowNetwork(Classifier):
    """A fast neural network with one hidden layer, on standardised features, with balanced classes and groups."""

    name = "shallow"

    units: PositiveInt = 32
    """The number of hidden units."""
    steps: PositiveInt = 150
    """The number of training batches, each of 256 samples."""

    def fit(self, data: TrainingData, context: FitContext) -> Fitted:
        import numpy as np
        from sklearn import neural_network, preprocessing
        from sklearn.exceptions import ConvergenceWarning

        from histozoo.contract.fitting import Fitted

        features, labels = data.arrays()
        weights = data.weights(data.rows)
        # One pass over a weighted sample takes the same time for any amount of data.
        rng = np.random.default_rng(context.seed)
        rows = rng.choice(len(labels), self.steps * BATCH_SIZE, p=weights / weights.sum())
        network = neural_network.MLPClassifier(
            [self.units],
            alpha=1,
            batch_size=BATCH_SIZE,
            learning_rate_init=0.01,
            max_iter=1,
            shuffle=False,
            random_state=int(rng.integers(2**32)),
        )
        scaler = preprocessing.StandardScaler()
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning), single_threaded_maths():
            network.fit(scaler.fit_transform(features)[rows], labels[rows])
        # Folded into the first layer, standardisation costs nothing at each pixel.
        network.coefs_[0] = network.coefs_[0] / scaler.scale_[:, None]
        network.intercepts_[0] = network.intercepts_[0] - scaler.mean_ @ network.coefs_[0]
        return Fitted(graph.from_sklearn(network))
