"""Thumbnails of slides, computed in bounded memory."""

import math
from dataclasses import dataclass

from PIL import Image

from histozoo.slides.slide import Slide
from histozoo.utils.parallel import ordered_map

BLOCK_SIZE = 1024
MAX_THUMBNAIL_SIZE = 4096


@dataclass(frozen=True)
class Thumbnail:
    image: Image.Image
    downsample: tuple[float, float]
    """Full-resolution pixels per thumbnail pixel, as (y, x)."""

    def reduce(self, factor: int) -> Thumbnail:
        return Thumbnail(self.image.reduce(factor), (self.downsample[0] * factor, self.downsample[1] * factor))


def make_thumbnail(slide: Slide, downsample: float, workers: int | None = None) -> Thumbnail:
    """Downsample `slide` by about `downsample`, reading the smallest level that has nearly that resolution."""
    level = slide.coarsest_level(downsample * 1.5)
    downsample_y, downsample_x = slide.downsample(level)
    factor = max(int(downsample / downsample_x), math.ceil(max(level.size) / MAX_THUMBNAIL_SIZE))
    # Blocks are about one stored tile high, so that few tiles need to stay in the cache.
    block_height = factor * math.ceil(min(max(level.tile_size[0], BLOCK_SIZE // 4), BLOCK_SIZE) / factor)
    block_width = factor * math.ceil(BLOCK_SIZE / factor)
    corners = [
        (top, left) for top in range(0, level.size[0], block_height) for left in range(0, level.size[1], block_width)
    ]
    corners.sort(key=lambda corner: corner[1] // level.stripe_width)
    level.reserve_cache(block_height)

    def reduce_block(corner: tuple[int, int]) -> Image.Image:
        return Image.fromarray(level.read(*corner, block_height, block_width, lambda _: None)).reduce(factor)

    image = Image.new("RGB", (math.ceil(level.size[1] / factor), math.ceil(level.size[0] / factor)))
    for (top, left), block in zip(corners, ordered_map(reduce_block, corners, workers), strict=True):
        image.paste(block, (left // factor, top // factor))
    return Thumbnail(image, (downsample_y * factor, downsample_x * factor))
