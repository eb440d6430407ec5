"""The statistics of cells' positions. A population is a class, or the cells that are positive for a stain."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from math import fsum
from statistics import fmean

from pydantic import BaseModel

DAB_POPULATION = "DAB+"


class MeanDistance(BaseModel):
    """The mean signed distance of `cells` cells to `region`. An empty `population` means all cells."""

    region: str
    population: str
    unit: str
    mean: float | None
    cells: int

    @property
    def column_name(self) -> str:
        name = f"distance_{self.unit}_{self.region}"
        return f"{name}_of_{self.population}" if self.population else name

    @property
    def total(self) -> float:
        return (self.mean or 0) * self.cells


class Hotspot(BaseModel):
    """The field of `cells` cells with the highest `share` of a population."""

    share: float
    cells: int
    x: float = 0
    y: float = 0
    radius: float = 0
    """The field's centre and radius are in full-resolution pixels. A mean of several slides has none."""


def format_hotspot_column(population: str) -> str:
    return "hotspot_dab_positive_share" if population == DAB_POPULATION else f"hotspot_share_{population}"


def pool_distances(distances: Iterable[MeanDistance]) -> list[MeanDistance]:
    """Return for each region and population the mean over all the cells of `distances`."""
    groups = defaultdict(list)
    for distance in distances:
        groups[distance.column_name].append(distance)
    pooled_distances = []
    for group in groups.values():
        cell_count = sum(distance.cells for distance in group)
        mean = fsum(distance.total for distance in group) / cell_count if cell_count else None
        pooled_distances.append(group[0].model_copy(update={"mean": mean, "cells": cell_count}))
    return pooled_distances


def pool_hotspots(slides: Iterable[Mapping[str, Hotspot]]) -> dict[str, Hotspot]:
    """Return the mean of each population's hotspots. Their maximum would increase with the number of `slides`."""
    groups = defaultdict(list)
    for hotspots in slides:
        for population, hotspot in hotspots.items():
            groups[population].append(hotspot)
    return {
        population: Hotspot(share=fmean(hotspot.share for hotspot in group), cells=group[0].cells)
        for population, group in groups.items()
    }
