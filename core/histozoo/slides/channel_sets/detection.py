"""Detection of files that are the channels of one image, by their names and then their contents, and opening them."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from histozoo.slides.channel_sets.names import (
    CHANNEL_NUMBER,
    ChannelToken,
    Evidence,
    find_token_groups,
    get_channel_name,
    select_channels,
)
from histozoo.slides.formats.channel_files import combine_channels, get_geometry, list_ndpis_files, open_raw_images
from histozoo.slides.formats.registry import open_file
from histozoo.slides.raw_image import RawImage
from histozoo.slides.scenes import ChannelSetName, parse_channel_set
from histozoo.utils.errors import HistozooError

CHANNEL_FILE_EXTENSIONS = (".tif", ".tiff", ".btf", ".tf8", ".ndpi", ".png", ".jpg", ".jpeg", ".bmp", ".webp", ".jp2")
MAX_READ_PIXELS = 2**22
PIXEL_STEP = 4
MAX_BLANK_VALUE = 25  # a colour image that is darker than this holds only noise, which has no hue
# Limits for a colour image that shows one channel, as fractions.
MAX_OFF_HUE_ENERGY = 0.1  # of the squared values
MAX_WEAKEST_COMPONENT = 0.35  # of the strongest, in a pseudo-colour
MAX_GREY_SPREAD = 0.03  # of the brightest value
MAX_BACKGROUND_RATIO = 0.5  # the median over the brightest value, in fluorescence


class Appearance(NamedTuple):
    hue: tuple[bool, ...] | None
    """Whether the pseudo-colour contains red, green and blue. None for a grey image."""
    has_dark_background: bool


def list_channel_files(path: Path) -> list[Path]:
    """Return the channel files of the image at `path`, or an empty list if it has no separate channel files."""
    if path.suffix.lower() == ".ndpis":
        with suppress(OSError, ValueError):  # the error is reported when the file is opened
            return list_ndpis_files(path)
    channel_set = parse_channel_set(path)
    return [path.with_name(name) for name in channel_set.file_names] if channel_set else []


def open_channel_set(path: Path, channel_set: ChannelSetName) -> RawImage:
    files = [path.with_name(name) for name in channel_set.file_names]
    with ExitStack() as stack:
        raw_images = open_raw_images(files, open_file, stack)
        names = []
        for raw_image, token in zip(raw_images, channel_set.tokens, strict=True):
            name = get_channel_name(channel_set.prefix, token)
            is_number = re.fullmatch(CHANNEL_NUMBER, name, re.IGNORECASE)
            names.append((is_number and raw_image.channel_names[0]) or name)
        return replace(combine_channels(path, raw_images, names), related_paths=files[1:], close=stack.pop_all().close)


def find_channel_sets(paths: Iterable[Path]) -> dict[Path, Path]:
    """Map each of `paths` that is a channel of an image to the path of that image."""
    paths = list(paths)
    ndpis_paths = [path for path in paths if path.suffix.lower() == ".ndpis"]
    images = {file: path for path in ndpis_paths for file in list_channel_files(path)}
    directories = defaultdict[Path, list[Path]](list)
    for path in paths:
        if path.suffix.lower() in CHANNEL_FILE_EXTENSIONS and path not in images:
            directories[path.parent].append(path)
    for files in directories.values():
        images |= _find_sets_in_directory(files)
    return images


def _find_sets_in_directory(paths: list[Path]) -> dict[Path, Path]:
    selections = filter(None, map(select_channels, find_token_groups(paths)))
    get_layout = cache(_read_layout)
    get_appearance = cache(_read_appearance)
    images: dict[Path, Path] = {}
    for _, tokens in sorted(selections, key=lambda selection: (-selection[0], -len(selection[1]))):
        partitions = defaultdict[object, list[ChannelToken]](list)
        for token in tokens:
            if token.path in images:
                continue
            if layout := get_layout(token.path):
                partitions[layout].append(token)
        for partition in partitions.values():
            selection = select_channels(partition)
            if not (selection and _has_channel_contents(*selection, get_appearance)):
                continue
            _, channels = selection
            name = ChannelSetName(channels[0].prefix, [token.text for token in channels], channels[0].suffix)
            image = channels[0].path.with_name(name.format_name())
            if parse_channel_set(image) == name:  # false for file names that contain braces
                images |= dict.fromkeys((token.path for token in channels), image)
    return images


def _has_channel_contents(
    evidence: Evidence, tokens: list[ChannelToken], get_appearance: Callable[[Path], Appearance | None]
) -> bool:
    """If `evidence` is weak, require a dark background in some file, and a different hue in each coloured file."""
    if evidence >= Evidence.NUCLEAR_DYE:
        return True
    appearances = list(filter(None, (get_appearance(token.path) for token in tokens)))
    hues = [appearance.hue for appearance in appearances if appearance.hue]
    return len(set(hues)) == len(hues) and any(appearance.has_dark_background for appearance in appearances)


def _read_layout(path: Path) -> object:
    """Return a value that is equal for the channels of one image, or None if the file is not a single channel."""
    with suppress(HistozooError), ExitStack() as stack:  # reported later, when the run opens the file
        raw_image = open_file(path)
        stack.callback(raw_image.close)
        has_named_dye = raw_image.is_fluorescence and raw_image.channel_names[0]
        if len(raw_image.channel_names) == 1 and (
            not raw_image.is_colour or has_named_dye or _measure_appearance(raw_image)
        ):
            return get_geometry(raw_image), raw_image.stored_bits == 32
    return None


def _read_appearance(path: Path) -> Appearance | None:
    with suppress(HistozooError), ExitStack() as stack:
        raw_image = open_file(path)
        stack.callback(raw_image.close)
        return _measure_appearance(raw_image)
    return None


def _measure_appearance(raw_image: RawImage) -> Appearance | None:
    """Return the appearance, or None if the image is neither grey nor one pseudo-colour, as a stain or composite."""
    samples = _sample_pixels(raw_image)
    if not len(samples):
        return None
    values = samples[:, : 3 if raw_image.is_colour else 1].T.astype(float, order="C")
    intensities = values.max(axis=0)
    median, max_intensity = np.percentile(intensities, [50, 99.99])
    is_dark = bool(median <= MAX_BACKGROUND_RATIO * max_intensity)
    is_blank = raw_image.stored_bits < 32 and max_intensity <= MAX_BLANK_VALUE
    if is_blank or np.ptp(values, axis=0).max() <= MAX_GREY_SPREAD * abs(max_intensity):
        return Appearance(None, is_dark)
    # The principal axis of the values is the pseudo-colour.
    energies, eigenvectors = np.linalg.eigh(values @ values.T)
    colour = abs(eigenvectors[:, -1]) / abs(eigenvectors[:, -1]).max()
    if energies[:-1].sum() > MAX_OFF_HUE_ENERGY * energies.sum() or colour.min() > MAX_WEAKEST_COMPONENT:
        return None
    return Appearance(tuple((colour > 0.5).tolist()), is_dark)


def _sample_pixels(raw_image: RawImage) -> np.ndarray:
    """Return `[pixels, samples]` from evenly spaced tiles of the smallest level, at the middle z-plane."""
    level = raw_image.levels[-1]
    tile_step = math.ceil(math.prod(level.size) / MAX_READ_PIXELS)
    indices = islice(np.ndindex(level.grid_shape), 0, None, tile_step)
    tiles = (raw_image.read_tile(level, row, column, [raw_image.z_count // 2], [0]) for row, column in indices)
    parts = [tile[::PIXEL_STEP, ::PIXEL_STEP].reshape(-1, tile.shape[2]) for tile in tiles if tile is not None]
    return np.concatenate(parts) if parts else np.empty((0, 1))
