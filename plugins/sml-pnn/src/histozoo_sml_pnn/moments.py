"""The first four statistical moments of each row of an array."""

from histozoo.graph import Array

# Without this floor, the skewness and kurtosis of a constant row are rounding noise, which differs between runtimes.
VARIANCE_FLOOR = 1e-4


def compute_moments(values: Array, mask: Array | None = None) -> dict[str, Array]:
    """Return the mean, population deviation, skewness and kurtosis (3 for a normal distribution) of each row.

    `values` is `[N, count]`. With `mask`, only the values where it is 1 are used.
    """

    def compute_mean(terms: Array) -> Array:
        return terms.mean(1) if mask is None else (terms * mask).sum(1) / mask.sum(1)

    initial_mean = compute_mean(values)
    centred = values - initial_mean
    correction = compute_mean(centred)  # the rounding error of the first mean
    centred = centred - correction
    squares = centred.square()
    variance = compute_mean(squares)
    floored_variance = variance + VARIANCE_FLOOR
    return {
        "mean": initial_mean + correction,
        "deviation": variance.sqrt(),
        "skewness": compute_mean(squares * centred) / (floored_variance * floored_variance.sqrt()),
        "kurtosis": compute_mean(squares.square()) / floored_variance.square(),
    }
