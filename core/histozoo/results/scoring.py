"""Scoring of cells by intensity thresholds: DAB grades, and the phenotypes of multiplex fluorescence."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import combinations, product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import JsonValue

from histozoo.cells.compartments import DAB, Expansion, IntensityKey, get_intensities, list_signals
from histozoo.cells.contours import Cells
from histozoo.options.shared import COMPARTMENTS, DEFAULT_DAB_THRESHOLDS, DEFAULT_EXPANSION_UM, StainGradingOptions
from histozoo.results.statistics import IntensityClass, PhenotypeCount
from histozoo.slides.calibration.image import CalibratedSlide
from histozoo.utils.colours import Colour, generate_colour
from histozoo.utils.errors import HistozooError

GRADE_NAMES = ("Negative", "1+", "2+", "3+")  # QuPath's intensity classes
GRADE_COLOURS: tuple[Colour, ...] = (40, 110, 255), (255, 220, 0), (255, 135, 0), (255, 20, 70)
ALL_NEGATIVE_COLOUR = (190, 190, 190)
MAX_ENUMERATED_MARKERS = 4  # the number of combinations doubles with each marker
MAX_PAIRED_MARKERS = 8


class Marker(NamedTuple):
    name: str
    """DAB or a fluorescence channel."""
    compartment: str
    thresholds: tuple[float, ...]


class Phenotype(NamedTuple):
    """A subset of cells. Each mapping gives the allowed grades of some markers, by the marker's index."""

    grades: Mapping[int, Sequence[int]]
    parent_grades: Mapping[int, Sequence[int]] = {}
    """The cells that its fraction is relative to."""


class CellScorer:
    """Applies the options' thresholds to the cells of one slide. The constructor raises if they do not fit it."""

    def __init__(self, slide: CalibratedSlide, options: StainGradingOptions) -> None:
        self.slide = slide
        self._options = options
        self.markers = _resolve_markers(slide, options)
        self.compartment = options.compartment
        used_compartments = {options.compartment, *(marker.compartment for marker in self.markers)}
        self.expansion = Expansion(tuple(sorted(used_compartments - {"nucleus"})), options.expansion)
        if self.expansion.compartments and not slide.mpp:
            raise HistozooError(
                f"{slide.path} has no pixel size, which the {self.expansion.compartments[0]} compartment needs, "
                "because --expansion is in um. Give the um/px with --mpp."
            )
        channel_names = [marker.name for marker in self.markers] if slide.glow else None
        self.phenotypes = dict(iter_phenotypes(channel_names, options.phenotype_names))

    @property
    def settings(self) -> dict[str, JsonValue]:
        """The options that differ from their defaults, for the result's key."""
        options = self._options
        values_and_defaults: dict[str, tuple[JsonValue, JsonValue]] = {
            "dab_thresholds": (list(options.dab_thresholds), list(DEFAULT_DAB_THRESHOLDS)),
            "compartment": (options.compartment, "nucleus"),
            "expansion": (options.expansion, DEFAULT_EXPANSION_UM),
            "channel_thresholds": (
                ",".join(f"{key}={value}" for key, value in options.channel_thresholds.items()),
                "",
            ),
            "phenotypes": (",".join(options.phenotype_names), ""),
            "intensity_classes": (options.intensity_classes, "auto"),
        }
        return {name: value for name, (value, default) in values_and_defaults.items() if value != default}

    @cached_property
    def has_dab(self) -> bool:
        """Whether DAB is scored. This needs the slide's survey."""
        record = self.slide.calibration.cached_record
        is_forced = self._options.intensity_classes == "always" or self.compartment != "nucleus"
        return not self.slide.glow and (is_forced or (record is not None and record.stain == "H-DAB"))

    @property
    def is_scored(self) -> bool:
        return self.has_dab or bool(self.slide.glow and self.markers)

    @property
    def description(self) -> str | None:
        """The thresholds and their compartments, for a methods paragraph."""
        quantity = "intensity" if self.slide.glow else "optical density"
        text = "; ".join(
            f"{name} {quantity} in the {compartment} from {', '.join(f'{threshold:g}' for threshold in thresholds)}"
            for name, compartment, thresholds in self.markers
        )
        if self.expansion.compartments:
            text += f", with nuclei expanded by up to {self.expansion.distance_um:g} \u00b5m"
        return text if self.is_scored else None

    def create_classifier(
        self, class_colours: Mapping[str, Colour], excluded_classes: Sequence[str] = ()
    ) -> IntensityClassifier | None:
        """Return None if cells are to be shown by the model's classes alone."""
        mode = self._options.intensity_classes
        # A model's classes may already mean positive and negative, so they are subdivided only on request.
        is_requested = len(class_colours) == 1 or bool(self.settings)
        if self.is_scored and mode != "never" and is_requested:
            return IntensityClassifier(self.markers, class_colours, excluded_classes)
        return None

    def get_intensities(self, cells: Cells) -> dict[IntensityKey, np.ndarray]:
        return get_intensities(self.slide, cells, self.expansion)

    def compute_grades(self, cells: Cells) -> NDArray[np.intp]:
        """Return `[cells, markers]`: the number of thresholds reached. A cell is positive for a marker above 0."""
        intensities = self.get_intensities(cells)
        grades = np.zeros((len(cells), len(self.markers)), np.intp)
        for index, marker in enumerate(self.markers):
            grades[:, index] = count_reached_thresholds(intensities[marker.compartment, marker.name], marker.thresholds)
        return grades

    def count_phenotypes(
        self, grades: np.ndarray, labels: np.ndarray, density_weights: np.ndarray, class_labels: Mapping[str, int]
    ) -> dict[str, PhenotypeCount]:
        """Count each phenotype, and each marker's positive cells in each class of `class_labels`."""

        def select_cells(allowed_grades: Mapping[int, Sequence[int]]) -> np.ndarray:
            masks = [np.isin(grades[:, index], allowed) for index, allowed in allowed_grades.items()]
            return np.asarray(np.all([labels >= 0, *masks], axis=0))

        if not self.is_scored:
            return {}
        masks = {name: tuple(map(select_cells, phenotype)) for name, phenotype in self.phenotypes.items()}
        if len(class_labels) > 1:
            for (index, marker), (class_name, label) in product(enumerate(self.markers), class_labels.items()):
                masks[f"{marker.name}+ of {class_name}"] = grades[:, index] > 0, labels == label
        return {
            f"{name} (threshold)" if name in class_labels else name: PhenotypeCount(
                count=int((mask & parent_mask).sum()),
                parent_count=int(parent_mask.sum()),
                density_count=float(density_weights[mask & parent_mask].sum()),
            )
            for name, (mask, parent_mask) in masks.items()
        }


class IntensityClassifier:
    """Names and colours cells by their grades, as subclasses if the model has several classes, and counts them."""

    def __init__(
        self, markers: Sequence[Marker], class_colours: Mapping[str, Colour], excluded_classes: Sequence[str]
    ) -> None:
        """`excluded_classes` are not subdivided."""
        self._excluded_classes = excluded_classes
        self._markers = markers
        self._classes = list(class_colours.items())
        self._has_grades = len(markers[0].thresholds) > 1
        self._counts = Counter[tuple[int, ...]]()
        if self._has_grades:
            self._counts.update(dict.fromkeys(product(range(len(self._classes)), range(len(GRADE_NAMES))), 0))

    def classify(self, labels: np.ndarray, grades: np.ndarray) -> list[tuple[str, Colour] | None]:
        """Return the name and colour of each cell's class, or None for an unread cell, whose label is -1."""
        keys = list(map(tuple, np.c_[labels, grades].tolist()))
        counts = Counter(key for key in keys if key[0] >= 0)
        self._counts.update(counts)
        classes = {key: self._describe_class(*key) for key in counts}
        return list(map(classes.get, keys))

    @property
    def classes(self) -> dict[str, IntensityClass]:
        """The classes so far, with their counts."""
        classes: dict[str, IntensityClass] = {}
        for key, count in sorted(self._counts.items()):
            name, colour = self._describe_class(*key)
            classes.setdefault(name, IntensityClass(count=0, colour=colour)).count += count
        return classes

    def _describe_class(self, label: int, *grades: int) -> tuple[str, Colour]:
        class_name, class_colour = self._classes[label]
        if class_name in self._excluded_classes:
            return class_name, class_colour
        has_classes = len(self._classes) > 1
        if self._has_grades:
            name = GRADE_NAMES[grades[0]]
            colour = _shade_colour(class_colour, grades[0]) if has_classes else GRADE_COLOURS[grades[0]]
        else:
            names = [marker.name for marker in self._markers]
            positive_name = _format_phenotype({index: 1 for index, grade in enumerate(grades) if grade}, names)
            if len(names) <= MAX_ENUMERATED_MARKERS:
                name = _format_phenotype(dict(enumerate(grades)), names)
            else:
                name = f"{positive_name} only" if positive_name else GRADE_NAMES[0]
            code = sum(grade << index for index, grade in enumerate(grades)) + (label << len(grades))
            colour = generate_colour(code - 1) if code else ALL_NEGATIVE_COLOUR
        return f"{class_name}: {name}" if has_classes else name, colour


def iter_phenotypes(
    names: Sequence[str] | None, requested_names: Sequence[str] = ()
) -> Iterator[tuple[str, Phenotype]]:
    """Yield the phenotypes of the fluorescence channels `names`, or with None those of DAB."""
    if names is None:
        yield f"{DAB}+", Phenotype({0: (1, 2, 3)})
        yield from ((f"{DAB} {name}", Phenotype({0: (grade,)})) for grade, name in enumerate(GRADE_NAMES))
        return
    pairs = list(combinations(range(len(names)), 2)) if len(names) <= MAX_PAIRED_MARKERS else []
    signs = [{index: 1} for index in range(len(names))] + [dict.fromkeys(pair, 1) for pair in pairs]
    if 0 < len(names) <= MAX_ENUMERATED_MARKERS:
        signs += [dict(enumerate(grades)) for grades in product((1, 0), repeat=len(names))]
    signs += [_parse_phenotype(text, names) for text in requested_names]
    for grades in signs:
        yield _format_phenotype(grades, names), Phenotype({index: (grade,) for index, grade in grades.items()})
    for pair in pairs:
        for parent, child in (pair, pair[::-1]):
            yield f"{names[child]}+ of {names[parent]}+", Phenotype({child: (1,)}, {parent: (1,)})


def count_reached_thresholds(values: np.ndarray, thresholds: Sequence[float]) -> NDArray[np.intp]:
    return (values[:, None] >= np.asarray(thresholds, np.float32)).sum(axis=1)


def _shade_colour(colour: Colour, grade: int) -> Colour:
    """Return a tint of `colour` for grade 0, and a darker shade for each higher grade."""
    target, weight = ((255, 0.6), (0, 0), (0, 0.3), (0, 0.6))[grade]
    red, green, blue = (round(value + weight * (target - value)) for value in colour)
    return red, green, blue


def _resolve_markers(slide: CalibratedSlide, options: StainGradingOptions) -> list[Marker]:
    if not slide.glow:
        if options.channel_thresholds:
            raise HistozooError(
                f"{slide.path} is treated as brightfield, but --channel-thresholds is for fluorescence. Use "
                "--dab-thresholds, or give --modality fluorescence."
            )
        return [Marker(DAB, options.compartment, tuple(options.dab_thresholds))]
    names = list_signals(slide)
    if options.intensity_classes == "always" and not options.channel_thresholds:
        raise HistozooError(
            f"{slide.path} is fluorescence, so intensity classes need --channel-thresholds, such as {names[-1]}=500."
        )
    names_by_key = {name.casefold(): name for name in names}
    markers: dict[str, Marker] = {}
    for key, threshold in options.channel_thresholds.items():
        channel, _, compartment = (part.strip() for part in key.casefold().rpartition(":"))
        if compartment not in COMPARTMENTS or not channel:
            channel = key.casefold()
            compartment = options.compartment
        name = names_by_key.get(channel)
        if name is None:
            raise HistozooError(
                f"{slide.path} has no channel {key}, which --channel-thresholds names. Its channels are "
                f"{', '.join(names)}."
            )
        if name in markers:
            raise HistozooError(f"--channel-thresholds names the channel {name} twice. Give it one threshold.")
        markers[name] = Marker(name, compartment, (float(str(threshold)),))
    return list(markers.values())


def _format_phenotype(grades: Mapping[int, int], names: Sequence[str]) -> str:
    return " ".join(names[index] + "-+"[grade] for index, grade in sorted(grades.items()))


def _parse_phenotype(text: str, names: Sequence[str]) -> dict[int, int]:
    """Return the grade, 0 or 1, of each marker in `text`, by its index in `names`."""
    keys = [name.casefold() for name in names]
    pattern = re.compile(rf"({'|'.join(map(re.escape, sorted(keys, key=len, reverse=True)))})([+-])")
    terms = pattern.findall(text.casefold())
    grades = {keys.index(key): int(sign == "+") for key, sign in terms}
    if len(grades) < len(terms) or pattern.sub("", text.casefold()).strip():
        raise HistozooError(
            f"--phenotypes cannot read '{text}'. Write each channel once, followed by + or -. The channels with a "
            f"threshold are {', '.join(names)}."
        )
    return grades
