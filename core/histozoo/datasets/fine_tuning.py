"""Converting cell annotations to training examples for fine-tuning a detector."""

from collections.abc import Iterator

import numpy as np
import shapely
from skimage.draw import polygon

from histozoo.cells.contours import Cells
from histozoo.cells.search import CellSearch, select_evenly_spaced
from histozoo.contract.fitting import MarkedImage
from histozoo.datasets.cell_planning import compute_centroids, list_cell_annotations
from histozoo.datasets.dataset import Sample
from histozoo.utils.errors import HistozooError

MAX_VIEWS_PER_IMAGE = 16


def iter_annotated_views(sample: Sample, search: CellSearch, source_id: int) -> Iterator[MarkedImage]:
    """Yield the blocks of an image that contain an annotation or overlap its fully annotated region."""
    annotations = list_cell_annotations(sample, search.diameter)
    centres = compute_centroids(annotations)
    polygon_cells = Cells.from_geometries(
        [annotation.geometry for annotation in annotations if annotation.geometry.area]
    )
    region = sample.fully_annotated_region or shapely.Polygon()
    for index in select_evenly_spaced(
        sorted({*search.grid.find_blocks_near(centres), *search.grid.find_blocks_in_region(region)}),
        MAX_VIEWS_PER_IMAGE,
    ):
        block = search.grid.read_block(index, has_margin=False)
        if block.error_message:
            raise HistozooError(block.error_message)
        pixels = block.pixels
        corner = search.grid.get_corner(block)
        size = pixels.shape[:2]
        origin = corner[::-1]
        points = centres / search.grid.scale - origin
        label_image = np.zeros(size, np.int32)
        for cell_id, ring in enumerate(polygon_cells.rings(), start=1):
            x, y = (ring / search.grid.scale - origin - 0.5).T
            label_image[polygon(y, x, size)] = cell_id
        rows, columns = (np.indices(size) + corner[:, None, None] + 0.5) * search.grid.scale
        shapely.prepare(region)
        is_fully_annotated = shapely.contains_xy(region, columns, rows)
        is_in_view = ((points >= 0) & (points < size[::-1])).all(axis=1)
        yield MarkedImage(pixels, points[is_in_view], label_image, is_fully_annotated, source_id)
