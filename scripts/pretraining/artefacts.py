"""Draw objects that are not cells: fat vacuoles, red blood cells, scale bars, text and ink."""

import string
from functools import cache

import numpy as np
from histozoo.builtin.detectors.unet.fine_tuning.targets import apply_gaussian_blur
from histozoo.builtin.detectors.unet.labels import Labels, Maps
from histozoo.slides.slide import Pixels
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFont

from pretraining.textures import generate_noise

ERYTHROCYTE_COLOURS = np.array([[225, 70, 90], [225, 150, 165]])


def draw_vacuoles(pixels: Pixels, labels: Labels, rng: Generator) -> tuple[Pixels, Labels]:
    """Return copies of `pixels` and `labels` with round, nearly white holes."""
    radii_px = np.exp(rng.normal(rng.uniform(1.5, 2.8), 0.4, rng.integers(4, 40))).clip(2.5, 40)
    mask, labels = sample_discs(labels, radii_px, 0.12, rng)
    opacity = apply_gaussian_blur(mask, rng.uniform(0.5, 1.5))[..., None]
    rim = (apply_gaussian_blur(mask, 2) * rng.uniform(-0.3, 0.6)).clip(0)[..., None]
    colour = rng.uniform(232, 255) + rng.normal(0, 2, 3)
    residue = (rng.uniform(-0.1, 0.25) + 0.05 * generate_noise(labels, rng.uniform(3, 12), rng)).clip(0)[..., None]
    interior = colour + residue * (pixels.mean(axis=(0, 1)) - colour)
    return _blend(pixels * (1 - rim), interior, opacity), labels


def draw_erythrocytes(pixels: Pixels, labels: Labels, rng: Generator) -> tuple[Pixels, Labels]:
    """Return copies of `pixels` and `labels` with red or pink discs that have pale centres."""
    radii_px = rng.uniform(4.5, 9) * rng.uniform(0.85, 1.15, rng.integers(5, 40 if labels.any() else 150))
    mask, labels = sample_discs(labels, radii_px, 0.05, rng)
    colour = ERYTHROCYTE_COLOURS[0] + rng.random() * np.diff(ERYTHROCYTE_COLOURS, axis=0)[0] + rng.normal(0, 6, 3)
    pallor = ((apply_gaussian_blur(mask, 3) - 0.7) * rng.uniform(0, 3)).clip(0, 1) + 0.04 * generate_noise(
        labels, 3, rng
    )
    return _blend(
        pixels, colour + pallor[..., None] * (245 - colour), apply_gaussian_blur(mask, 0.8)[..., None]
    ), labels


def draw_scale_bar(pixels: Pixels, labels: Labels, rng: Generator) -> tuple[Pixels, Labels]:
    """Return copies of `pixels` and `labels` with a bar and text, which are usually in a white box."""
    overlay = Image.new("RGBA", labels.shape[::-1])
    drawing = ImageDraw.Draw(overlay)
    font_size = int(rng.uniform(9, 44))
    text = f"{rng.choice([10, 20, 25, 50, 100, 200, 500])} {rng.choice(['um', 'mm'])}"
    if rng.random() < 0.4:
        text = "".join(rng.choice(list(string.ascii_letters + string.digits), rng.integers(1, 8)))
    x, y = rng.uniform(-10, 90, 2).astype(int).tolist()
    colour = (*rng.integers(0, 50, 3).tolist(), 255)
    right = x + int(drawing.textlength(text, _load_font(font_size)))
    bar_top = y + int(1.3 * font_size)
    bar_bottom = bar_top + int(rng.uniform(1, 10))
    if rng.random() < 0.6:
        margin = int(rng.uniform(4, 25))
        drawing.rectangle((x - margin, y - margin // 2, right + margin, bar_bottom + margin // 2), "white")
    elif rng.random() < 0.3:
        colour = (255, 255, 255, 255)
    drawing.text((x, y), text, colour, _load_font(font_size), stroke_width=int(rng.random() < 0.3))
    drawing.rectangle((x - 3, bar_top, right + 3, bar_bottom), colour)
    planes = np.asarray(overlay)
    opacity = planes[..., 3] / 255
    return _blend(pixels, planes[..., :3], opacity[..., None]), _erase_cells(labels, opacity > 0.5)


def draw_ink(pixels: Pixels, labels: Labels, rng: Generator) -> tuple[Pixels, Labels]:
    """Return a copy of `pixels` with a translucent pen mark, and `labels`, since the cells stay visible."""
    coverage = ((generate_noise(labels, rng.uniform(60, 150), rng) + 0.1 * generate_noise(labels, 6, rng)) * 6).clip(
        0, 1
    )
    density = coverage * (1 + 0.15 * generate_noise(labels, rng.uniform(4, 20), rng))
    transmittance = np.exp(-density[..., None] * rng.dirichlet(np.ones(3) * 2) * rng.uniform(0.7, 3))
    return (pixels * transmittance).clip(0, 255).astype(np.uint8), labels


def sample_discs(labels: Labels, radii_px: np.ndarray, irregularity: float, rng: Generator) -> tuple[Maps, Labels]:
    """Return a mask of discs that do not bisect cells, and `labels` without the covered pixels."""
    mask = np.zeros(labels.shape, bool)
    areas = np.bincount(labels.ravel())
    row_warp, column_warp = (generate_noise(labels, 12, rng) * rng.uniform(0, 12 * irregularity) for _ in range(2))
    for radius_px in np.sort(radii_px)[::-1]:
        row, column = rng.random(2) * labels.shape
        window = tuple(slice(max(int(c - 1.5 * radius_px), 0), int(c + 1.5 * radius_px) + 2) for c in (row, column))
        rows, columns = (np.arange(size)[part] for size, part in zip(labels.shape, window, strict=True))
        aspect = np.exp(rng.normal(0, irregularity))
        row_offsets = (rows[:, None] + row_warp[window] - row) * aspect
        column_offsets = (columns + column_warp[window] - column) / aspect
        squared_distances = row_offsets**2 + column_offsets**2
        disc = squared_distances < radius_px**2
        covered_fractions = np.bincount(labels[window][disc], minlength=len(areas))[1:] / areas[1:].clip(1)
        if ((covered_fractions > 0.3) & (covered_fractions < 0.8)).any():
            continue
        if not mask[window][squared_distances < (radius_px + 1) ** 2].any():
            mask[window] |= disc
    return mask, _erase_cells(labels, mask)


def _erase_cells(labels: Labels, mask: np.ndarray) -> Labels:
    """Return `labels` without the pixels in `mask`, and without the cells that it mostly covers."""
    areas = np.bincount(labels.ravel())
    is_visible = np.bincount(labels[mask], minlength=len(areas)) < 0.7 * areas
    return labels * (is_visible[labels] & ~mask)


def _blend(background: np.ndarray, foreground: np.ndarray, opacity: np.ndarray) -> Pixels:
    return (background * (1 - opacity) + foreground * opacity).clip(0, 255).astype(np.uint8)


@cache
def _load_font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.load_default(size)
