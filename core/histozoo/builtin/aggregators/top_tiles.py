"""Max and top-k pooling, for lesions that cover only a few tiles."""

from typing import TYPE_CHECKING

from pydantic import PositiveFloat, PositiveInt

from histozoo import graph
from histozoo.contract.components import Aggregator

if TYPE_CHECKING:
    from onnx import ModelProto

    from histozoo.contract.fitting import FitContext, TrainingSlides

DEFAULT_PENALTY = 0.03


def _compute_tile_weights(evidence: graph.Array) -> graph.Array:
    """Return each tile's weight from its score, which is the logarithm of `evidence`.

    With `evidence` itself, one tile would dominate a lesion. The fourth power suppresses tiles with typical scores.
    """
    scores = (evidence + 1e-30).log()
    return (scores - scores.min(0) + 1e-3).square().square()


class Maximum(Aggregator):
    """Each class's highest-scoring tile, with a linear score that is learnt from the slide labels."""

    name = "max"

    tile_penalty: PositiveFloat = DEFAULT_PENALTY
    """The strength of the L2 penalty on the tile score. Higher values reduce overfitting."""

    def graph(self, classes: int) -> ModelProto:
        return graph.trace(lambda evidence, _: (evidence.max(0), _compute_tile_weights(evidence)), [classes], [1])

    def fit(self, slides: TrainingSlides, context: FitContext) -> ModelProto:
        from histozoo.builtin.mil.top_tiles import fit_tile_scores

        return fit_tile_scores(slides, 1, self.tile_penalty, context.seed)


class TopK(Aggregator):
    """The mean of each class's highest-scoring tiles, with a linear score that is learnt from the slide labels."""

    name = "top-k"

    top_tiles: PositiveInt = 5
    """The number of highest-scoring tiles to average."""
    tile_penalty: PositiveFloat = DEFAULT_PENALTY
    """The strength of the L2 penalty on the tile score. Higher values reduce overfitting."""

    def graph(self, classes: int) -> ModelProto:
        import spox.opset.ai.onnx.v18 as op

        def pool_top_tiles(evidence: graph.Array, areas: graph.Array) -> tuple[graph.Array, graph.Array]:
            # Tiles are counted by area, so that partial tiles, as with --overlap, give the same result as full tiles.
            sorted_evidence, order = op.top_k(evidence.var, op.shape(evidence.var, end=1), axis=0)
            sorted_areas = graph.Array(op.gather_elements((areas + evidence * 0).var, order, axis=0))
            cumulative_areas = graph.Array(op.cumsum(sorted_areas.var, op.const(0)))
            included_areas = (self.top_tiles - cumulative_areas + sorted_areas).relu().minimum(sorted_areas)
            mean_score = ((graph.Array(sorted_evidence) + 1e-30).log() * included_areas).sum(0) / included_areas.sum(0)
            return mean_score.exp(), _compute_tile_weights(evidence)

        return graph.trace(pool_top_tiles, [classes], [1])

    def fit(self, slides: TrainingSlides, context: FitContext) -> ModelProto:
        from histozoo.builtin.mil.top_tiles import fit_tile_scores

        return fit_tile_scores(slides, self.top_tiles, self.tile_penalty, context.seed)
