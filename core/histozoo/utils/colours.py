"""Class colours, which are the same in every output."""

import colorsys
import re
from collections.abc import Mapping, Sequence
from itertools import cycle

Colour = tuple[int, int, int]

POSITIVE_CLASS_PATTERN = re.compile(r"(?i)(?<![a-z])pos(itive)?\b|\+$")
NEGATIVE_CLASS_PATTERN = re.compile(r"(?i)(?<![a-z])neg(ative)?\b|-$")
# Okabe and Ito's colour-blind-safe palette, followed by two of Paul Tol's colours.
PALETTE: list[Colour] = [
    (213, 94, 0),
    (0, 114, 178),
    (0, 158, 115),
    (240, 228, 66),
    (204, 121, 167),
    (86, 180, 233),
    (230, 159, 0),
    (51, 34, 136),
    (136, 34, 85),
]


def generate_class_colours(count: int) -> list[Colour]:
    """Return distinct colours, starting with a palette that colour-blind readers can distinguish.

    Parameters
    ----------
    count : int
        The number of colours.

    Returns
    -------
    list of tuple
        Red, green and blue, from 0 to 255.

    Examples
    --------
    >>> histozoo.generate_class_colours(2)
    [(213, 94, 0), (0, 114, 178)]
    """
    return list(map(generate_colour, range(count)))


def generate_colour(index: int) -> Colour:
    """Return the colour at `index` in the sequence of `generate_class_colours`."""
    if index < len(PALETTE):
        return PALETTE[index]
    # Beyond the palette, successive hues differ by the golden ratio, which spreads them evenly.
    red, green, blue = colorsys.hsv_to_rgb(index * 0.618 % 1, 0.6, 0.8)
    return int(red * 255), int(green * 255), int(blue * 255)


def assign_class_colours(
    names: Sequence[str], annotation_colours: Mapping[str, Colour | None] | None = None
) -> list[Colour]:
    """Assign each class the colour of its annotations, or else an unused colour.

    Parameters
    ----------
    names : list of str
        The class names.
    annotation_colours : dict
        The colour of each class that has one. If classes share a colour, the first of them keeps it.

    Returns
    -------
    list of tuple
        Red, green and blue, from 0 to 255.

    Examples
    --------
    >>> histozoo.assign_class_colours(["glia", "neuron"], {"neuron": (255, 0, 0)})
    [(213, 94, 0), (255, 0, 0)]
    """
    colour_by_class: dict[str, Colour] = {}
    for name in names:
        colour = (annotation_colours or {}).get(name)
        if colour and colour not in colour_by_class.values():
            colour_by_class[name] = colour
    used_colours = set(colour_by_class.values())
    # Generated hues repeat after 500 classes, so the unused colours can run out.
    unused_colours = cycle([colour for colour in generate_class_colours(len(names)) if colour not in used_colours])
    for name in sorted(names, key=_get_colour_priority):
        if name not in colour_by_class:
            colour_by_class[name] = next(unused_colours)
    return [colour_by_class[name] for name in names]


def _get_colour_priority(class_name: str) -> int:
    """Sort positive, then negative classes first: the palette starts with the colours of DAB and its counterstain."""
    if POSITIVE_CLASS_PATTERN.search(class_name):
        return 0
    return 1 if NEGATIVE_CLASS_PATTERN.search(class_name) else 2
