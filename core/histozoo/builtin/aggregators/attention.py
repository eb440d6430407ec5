"""Attention pooling, for lesions that a linear score cannot detect."""

from typing import TYPE_CHECKING

from pydantic import PositiveFloat, PositiveInt

from histozoo import graph
from histozoo.contract.components import Aggregator

if TYPE_CHECKING:
    from onnx import ModelProto

    from histozoo.contract.fitting import FitContext, TrainingSlides


class Attention(Aggregator):
    """A small network learns how much weight each tile gets: gated attention (Ilse et al., ICML 2018)."""

    name = "attention"

    attention_units: PositiveInt = 16
    """The number of hidden units in the attention network."""
    attention_penalty: PositiveFloat = 0.03
    """The strength of the L2 penalty. Higher values reduce overfitting."""

    def graph(self, classes: int) -> ModelProto:
        def pool_by_attention(evidence: graph.Array, areas: graph.Array) -> tuple[graph.Array, graph.Array]:
            logits = evidence[:, :1]
            scores = evidence[:, 1:]
            weights = (logits - logits.max(0)).exp() * areas
            weights = weights / weights.sum(0)
            return (scores * weights).sum(0).softmax(), scores.softmax() * weights

        return graph.trace(pool_by_attention, [1 + classes], [1])

    def fit(self, slides: TrainingSlides, context: FitContext) -> ModelProto:
        from histozoo.builtin.mil.gated_attention import fit_attention

        return fit_attention(slides, self.attention_units, self.attention_penalty, context.seed)
