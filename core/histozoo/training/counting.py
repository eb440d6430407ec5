"""The method for count-only models, which have a single cell class."""

from collections.abc import Mapping

from histozoo import graph
from histozoo.contract.components import Classifier
from histozoo.contract.fitting import FitContext, Fitted, TrainingData
from histozoo.datasets.dataset import Dataset
from histozoo.training.ood import ColourStatistics
from histozoo.zoo.registry import DEFAULT_CELL_METHOD, MethodConfig, Registry


class ConstantClassifier(Classifier):
    name = "none"

    def fit(self, data: TrainingData, context: FitContext) -> Fitted:
        return Fitted(graph.trace(lambda features: features[:, :1] * 0, data.shape))


def resolve_method_configs(
    dataset: Dataset, requested_configs: list[MethodConfig], settings: Mapping[str, object]
) -> list[MethodConfig]:
    """Return `requested_configs`, or the default method for cells if there are none.

    If `dataset` has one class, return a method that only flags out-of-distribution cells.
    """
    class_names = {label for sample in dataset.samples for label in sample.labels}
    if len(class_names) == 1:
        return [MethodConfig("count", "", ColourStatistics(), ConstantClassifier())]
    return requested_configs or [Registry().configure_method(DEFAULT_CELL_METHOD, settings)]
