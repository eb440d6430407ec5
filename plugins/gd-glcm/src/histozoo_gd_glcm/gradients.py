"""The Sobel gradient and its quantised magnitude, in exact integer arithmetic so that all runtimes agree."""

from histozoo.graph import Array


def compute_sobel_gradient(grey: Array) -> tuple[Array, Array]:
    """Return the x and y gradients of `grey`, as MATLAB's `imgradientxy` does: unscaled, with replicated edges."""
    padded = grey.pad_edges(1)
    pair_sums = padded[:, :-1] + padded[:, 1:]
    smoothed = pair_sums[:, :-1] + pair_sums[:, 1:]
    differences = pair_sums[:, 1:] - pair_sums[:, :-1]
    difference_sums = differences[..., :-1] + differences[..., 1:]
    return smoothed[..., 2:] - smoothed[..., :-2], difference_sums[..., :-1] + difference_sums[..., 1:]


def quantise_magnitude(gradient_x: Array, gradient_y: Array, level_count: int, mask: Array | None) -> Array:
    """Quantise the gradient magnitude into `level_count` equal bins from 0 to its maximum inside `mask`."""
    squared_magnitude = gradient_x.square() + gradient_y.square()
    squared_magnitude = squared_magnitude if mask is None else squared_magnitude * mask
    max_squared = squared_magnitude.flatten().max(1).clip(1).reshape(1, 1)
    nearest_edge = ((squared_magnitude / max_squared).sqrt() * level_count).round()
    # A pixel reaches the nearest bin edge if squared_magnitude >= nearest_edge^2 * max_squared / level_count^2.
    # That product exceeds float32's integer range, so the quotient is split into its integer and fractional parts.
    integer_part = (max_squared * (1 / level_count**2)).floor()
    fractional_part = max_squared * (1 / level_count**2) - integer_part
    edge_squared = nearest_edge.square()
    is_below_edge = squared_magnitude - edge_squared * integer_part < edge_squared * fractional_part
    return (nearest_edge - is_below_edge).clip(0, level_count - 1)
