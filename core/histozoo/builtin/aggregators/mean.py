"""Mean pooling, for classes that cover the whole slide."""

from typing import TYPE_CHECKING

from histozoo import graph
from histozoo.contract.components import Aggregator

if TYPE_CHECKING:
    from onnx import ModelProto


class Mean(Aggregator):
    """The mean of the tiles' probabilities, weighted by tile area."""

    name = "mean"
    needs_every_tile = False

    def graph(self, classes: int) -> ModelProto:
        def pool_by_mean(probabilities: graph.Array, areas: graph.Array) -> tuple[graph.Array, graph.Array]:
            weights = probabilities * areas / areas.sum(0)
            return weights.sum(0), weights

        return graph.trace(pool_by_mean, [classes], [1])
