"""Detecting duplicate images, also after rotation, flipping or recompression."""

import base64
import hashlib
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.fft import dctn
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from histozoo.model.card import Box
from histozoo.slides.slide import Slide
from histozoo.slides.thumbnail import make_thumbnail

MAX_FULL_RESOLUTION_PIXELS = 25_000_000  # a larger image is hashed from a thumbnail
THUMBNAIL_SIZE = 2048
HASH_IMAGE_SIZE = 16
# In 8-bit levels. Blank images are alike without being copies, so they are never matched.
MIN_CONTRAST = 3.0
MAX_DIFFERENCE_FRACTION = 0.12  # as a fraction of the contrast
SEARCH_RADIUS = 1.5
NEIGHBOUR_COUNT = 16
MAX_CHANGED_BIT_FRACTION = 0.15  # unrelated images differ in about half
IMAGES_PER_BLOCK = 64
MAX_BOXES_PER_AXIS = 16
MIN_BOX_SIZE_PX = 512


@dataclass(frozen=True)
class ImageHash:
    digest: str | None
    """A hash of the colour histogram, which is invariant to rotation and flipping. None for a blank image."""
    thumbnail: NDArray[np.float32]

    @property
    def key(self) -> str:
        """Equal for images with the same pixels in the same orientation."""
        return f"{self.digest}-{zlib.crc32(self.thumbnail.round().astype(np.uint8).tobytes()):08x}"


class TrainingHashes(Protocol):
    """A card, or these fields of it."""

    @property
    def image_hashes(self) -> list[str]: ...

    @property
    def image_sketches(self) -> list[str]: ...

    @property
    def slide_fingerprints(self) -> list[str]: ...


def compute_image_hash(slide: Slide, workers: int | None = 1) -> ImageHash:
    """Hash `slide`, which must give the pixels as stored, with no white balance, since cards store these hashes."""
    downsample = 1 if slide.size[0] * slide.size[1] <= MAX_FULL_RESOLUTION_PIXELS else max(slide.size) / THUMBNAIL_SIZE
    image = make_thumbnail(slide, downsample, workers).image
    thumbnail = np.asarray(image.convert("F").resize((HASH_IMAGE_SIZE, HASH_IMAGE_SIZE), Image.Resampling.BILINEAR))
    histogram = np.array(image.histogram(), "<i8")
    is_blank = np.count_nonzero(histogram) <= 12
    digest = None if is_blank else hashlib.sha256(histogram.tobytes()).hexdigest()[:16]
    return ImageHash(digest, thumbnail)


def find_duplicate_pairs(image_hashes: Sequence[ImageHash]) -> list[tuple[int, int]]:
    """Return pairs of indices into `image_hashes` that connect every image with its duplicates."""
    first_index_by_digest: dict[str, int] = {}
    pairs = {
        (first_index_by_digest.setdefault(hashes.digest, index), index)
        for index, hashes in enumerate(image_hashes)
        if hashes.digest
    }
    thumbnails = np.stack([hashes.thumbnail for hashes in image_hashes])
    contrast = thumbnails.std(axis=(1, 2))
    textured_indices = np.flatnonzero(contrast >= MIN_CONTRAST)
    if len(textured_indices) > 1:
        # The mean of a coarse thumbnail's eight symmetries is the same for all duplicates, so it is the search key.
        coarse_thumbnails = (
            thumbnails[textured_indices].reshape(-1, 8, HASH_IMAGE_SIZE // 8, 8, HASH_IMAGE_SIZE // 8).mean(axis=(2, 4))
        )
        keys = np.mean(_stack_symmetries(coarse_thumbnails), axis=0)[:, *np.triu_indices(4)]
        _, neighbour_indices = KDTree(keys).query(keys, NEIGHBOUR_COUNT, p=np.inf, distance_upper_bound=SEARCH_RADIUS)
        for image, neighbours in zip(textured_indices, neighbour_indices, strict=True):
            neighbours = textured_indices[neighbours[neighbours < len(textured_indices)]]
            neighbours = neighbours[neighbours > image]
            if len(neighbours):
                differences = thumbnails[neighbours] - _stack_symmetries(thumbnails[image][None])
                rms_differences = np.sqrt(np.square(differences).mean(axis=(2, 3))).min(axis=0)
                duplicates = neighbours[rms_differences < MAX_DIFFERENCE_FRACTION * contrast[image]]
                pairs.update((int(image), int(duplicate)) for duplicate in duplicates)
    return sorted(pair for pair in pairs if pair[0] != pair[1])


def encode_perceptual_hashes(image_hashes: Sequence[ImageHash]) -> list[str]:
    """Return the perceptual hashes that a card stores of its training images: 256 bits each, which show no tissue."""
    bits = [_compute_dct_signs(hashes.thumbnail) for hashes in image_hashes if hashes.thumbnail.std() >= MIN_CONTRAST]
    return sorted({base64.b64encode(np.packbits(signs).tobytes()).decode() for signs in bits})


def merge_training_boxes(
    image_hashes: Sequence[ImageHash], images: NDArray[np.intp], boxes: NDArray[np.int64]
) -> dict[str, list[Box]]:
    """Return a few boxes around the patches of each image. `boxes` has each patch's x, y, width and height."""
    merged_boxes: dict[str, list[Box]] = {}
    order = np.argsort(images, kind="stable")
    indices, starts = np.unique(images[order], return_index=True)
    for image, image_boxes in zip(indices.tolist(), np.split(boxes[order], starts[1:]), strict=True):
        corners = image_boxes[:, :2]
        block_size = max(int(corners.max()) // MAX_BOXES_PER_AXIS + 1, MIN_BOX_SIZE_PX)
        _, block_ids = np.unique(corners // block_size, axis=0, return_inverse=True)
        for block_id in range(block_ids.max() + 1):
            members = image_boxes[block_ids == block_id]
            left, top = members[:, :2].min(axis=0).tolist()
            right, bottom = (members[:, :2] + members[:, 2:]).max(axis=0).tolist()
            merged_boxes.setdefault(image_hashes[image].key, []).append((left, top, right, bottom))
    return merged_boxes


def match_training_images(
    card: TrainingHashes, image_hashes: Sequence[ImageHash], fingerprints: Sequence[str | None]
) -> NDArray[np.bool_]:
    """Return which images the model was trained on: the same file, the same pixels, or a resized or lossy copy."""
    digests = set(card.image_hashes)
    slide_fingerprints = set(card.slide_fingerprints)
    is_identical = [
        hashes.digest in digests or fingerprint in slide_fingerprints
        for hashes, fingerprint in zip(image_hashes, fingerprints, strict=True)
    ]
    return _match_perceptual_hashes(card.image_sketches, image_hashes) | is_identical


def _match_perceptual_hashes(codes: Sequence[str], image_hashes: Sequence[ImageHash]) -> NDArray[np.bool_]:
    """Return which images match one of the perceptual hashes `codes`."""
    packed_bits = np.frombuffer(b"".join(map(base64.b64decode, codes)), np.uint8)
    training_bits = np.unpackbits(packed_bits).reshape(-1, HASH_IMAGE_SIZE**2)
    thumbnails = np.stack([hashes.thumbnail for hashes in image_hashes])
    signs = training_bits.T * np.float32(2) - 1
    block_matches = []
    for block in np.array_split(thumbnails, len(thumbnails) // IMAGES_PER_BLOCK + 1):
        agreement = (_compute_dct_signs(_stack_symmetries(block)) * np.float32(2) - 1) @ signs
        block_matches.append(
            agreement.max(axis=(0, 2), initial=0) >= (1 - 2 * MAX_CHANGED_BIT_FRACTION) * HASH_IMAGE_SIZE**2
        )
    return np.concatenate(block_matches) & (thumbnails.std(axis=(1, 2)) >= MIN_CONTRAST)


def _compute_dct_signs(thumbnails: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Return the signs of the cosine transform, which compression hardly changes."""
    return (dctn(thumbnails, axes=(-2, -1)) > 0).reshape(*thumbnails.shape[:-2], -1)


def merge_duplicate_groups(group_ids: NDArray[np.intp], pairs: Sequence[tuple[int, int]]) -> NDArray[np.intp]:
    """Renumber the images' `group_ids` so that groups which `pairs` of duplicates connect have the same ID."""
    links = group_ids[np.array(pairs, np.intp).reshape(-1, 2)].T
    graph = coo_array((np.ones(len(pairs)), tuple(links)), shape=(group_ids.max() + 1,) * 2)
    return connected_components(graph, directed=False)[1].astype(np.intp)[group_ids]


def _stack_symmetries(images: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.stack(
        [np.rot90(variant, turn_count, axes=(1, 2)) for variant in (images, images[:, ::-1]) for turn_count in range(4)]
    )
