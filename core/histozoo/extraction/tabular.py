"""Features as one row for each patch."""

from collections.abc import Mapping

from histozoo.contract.components import FeatureExtractor
from histozoo.contract.kinds import Kind
from histozoo.utils.errors import UsageError
from histozoo.zoo.registry import Registry


def create_tabular_extractor(name: str, settings: Mapping[str, object] | None) -> FeatureExtractor:
    extractor = Registry().create_extractor({**(settings or {}), "name": name})
    if extractor.kind is Kind.IMAGE:
        raise UsageError(
            f"{name} gives images, which do not fit in a table. `histozoo methods --pieces` lists the other extractors."
        )
    return extractor


def flatten_feature_names(names: list[str], shape: tuple[int, ...]) -> list[str]:
    """Return a name for each value of `shape`. A set's members and a sequence's steps are numbered from 0."""
    return names if len(shape) == 1 else [f"{name}_{index}" for index in range(shape[0]) for name in names]
