"""The writer for File > Save Selected Layers."""

import histozoo
import napari
import numpy as np
from napari.utils.transforms import Affine, CompositeAffine

from napari_histozoo.annotation_layers import iter_layer_annotations
from napari_histozoo.slides import LayerData, SlideView, find_visible_slide


def write_geojson(path: str, layers: list[LayerData]) -> list[str]:
    """Write `layers` as GeoJSON, in the pixel coordinates of the visible slide if there is one."""
    viewer = napari.current_viewer()
    slide = find_visible_slide(viewer)
    from_world = np.eye(3) if slide is None else np.linalg.inv(SlideView(slide).to_world)
    annotations: list[histozoo.Drawn] = []
    for layer in layers:
        options = layer[1]
        transform = CompositeAffine(**{key: options[key] for key in ("scale", "translate", "rotate", "shear")})
        to_world = Affine(affine_matrix=options["affine"]).compose(transform).affine_matrix
        annotations += iter_layer_annotations(layer, from_world @ to_world[-3:, -3:])
    histozoo.write_annotations(path, annotations)
    return [path]
