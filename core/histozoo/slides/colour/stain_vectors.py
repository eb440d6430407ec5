"""Stain vectors for colour deconvolution. The options import this module, so NumPy is imported on first use."""

from collections.abc import Sequence

from histozoo.utils.errors import UsageError

type StainVectors = tuple[tuple[float, ...], ...]

# Haematoxylin, eosin and DAB after Ruifrok and Johnston (Anal. Quant. Cytol. Histol. 23:291, 2001).
DEFAULT_STAIN_VECTORS: StainVectors = (0.65, 0.70, 0.29), (0.07, 0.99, 0.11), (0.27, 0.57, 0.78)
MIN_SINE = 0.1  # the sine of the smallest angle at which two stains can be separated


def complete_stain_vectors(values: Sequence[float]) -> StainVectors:
    """Return unit vectors of haematoxylin, a residual and DAB from the six `values` of `--stain-vectors`."""
    import numpy as np

    if len(values) == 6 and np.isfinite(values).all():
        haematoxylin, dab = np.reshape(values, (2, 3))
        vectors = np.array([haematoxylin, np.cross(dab, haematoxylin), dab])
        lengths = np.linalg.norm(vectors, axis=1)
        if lengths[1] > MIN_SINE * lengths[0] * lengths[2]:
            return tuple(map(tuple, (vectors / lengths[:, None]).tolist()))
    raise UsageError(
        "--stain-vectors takes R,G,B of the counterstain and then of the stain, which must differ in colour. Those "
        "of haematoxylin and DAB are 0.65,0.70,0.29,0.27,0.57,0.78."
    )
