"""Optical density sequences that describe texture at several scales, independently of the stain intensity."""

from histozoo import graph
from histozoo.graph import Array

from histozoo_tfts_lstm.feature_names import COLUMN_LAGS, ROW_LAGS
from histozoo_tfts_lstm.recurrence import split_segments

DENSITY_SCALE = 255  # one grey level near white is about 1, which suits the constants of the recurrence plots
MIN_DEVIATION = 0.5  # half a grey level near white, so that a constant signal standardises to 0
MIN_DIFFERENCE = 0.02  # in standard deviations; bounds the logarithm of a constant segment


def compute_optical_density(grey_signal: Array) -> Array:
    """Convert grey values from 0 to 255 to optical density times `DENSITY_SCALE`."""
    # The offsets keep the result finite at 0 and positive at 255.
    return ((grey_signal + 4) * (1 / 260)).log() * -DENSITY_SCALE


def compute_density_sequences(density: Array, patch_height: int, segment_count: int) -> list[Array]:
    """Compute `DENSITY_FEATURES`, each `[N, segment_count, 1]`, from `density`, `[N, samples]` in column order.

    Only the last changes when `density` is multiplied by a constant.
    """

    def average_segments(signal: Array) -> Array:
        points, is_valid = split_segments(signal, segment_count)
        return (points * (is_valid / is_valid.sum(axis=0))).sum(2).reshape(segment_count, 1)

    centred = density - density.mean(1)
    centred = centred - centred.mean(1)  # removes the first mean's rounding error, which differs between runtimes
    z_scores = centred / (centred.square().mean(1).sqrt() + MIN_DEVIATION)
    sequences = [average_segments(z_scores), average_segments(z_scores.abs())]
    for lag in (*ROW_LAGS, *(column_lag * patch_height for column_lag in COLUMN_LAGS)):
        differences = (z_scores - _roll_signal(z_scores, lag)).abs()
        sequences.append((average_segments(differences) + MIN_DIFFERENCE).log())
    return [*sequences, average_segments(density) * (1 / DENSITY_SCALE)]


def _roll_signal(signal: Array, lag: int) -> Array:
    """Delay `signal` by `lag` samples, circularly."""
    start = -lag % signal.shape[1]
    return graph.concatenate([signal[:, start:], signal[:, :start]]) if start else signal
