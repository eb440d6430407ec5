"""The built-in aggregators."""

from histozoo.builtin.aggregators.attention import Attention
from histozoo.builtin.aggregators.mean import Mean
from histozoo.builtin.aggregators.top_tiles import Maximum, TopK
from histozoo.contract.components import Aggregator
from histozoo.contract.kinds import Kind


def list_candidate_aggregators(kind: Kind) -> list[Aggregator]:
    """Return the candidates, simplest first. Trainable aggregators need features, which `Kind.IMAGE` lacks."""
    return [Mean()] if kind is Kind.IMAGE else [Mean(), Maximum(), TopK(), Attention()]
