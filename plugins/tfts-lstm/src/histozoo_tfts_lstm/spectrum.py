"""The time-frequency features, on the default spectrogram of MATLAB's `instfreq` and `pentropy`."""

import bisect
import math

import numpy as np
from histozoo import graph
from histozoo.graph import Array

SAMPLING_RATE_HZ = 300
FREQUENCY_COUNT = 1024
KAISER_BETA = 20
OVERLAP_FRACTION = 0.758074  # 1 - 1 / (2 ENBW - 1), with MATLAB's estimate of the window's noise bandwidth
EPSILON = float(np.finfo(float).eps)


def compute_framing(sample_count: int) -> tuple[int, int, int]:
    """Return the window length, the hop length and the frame count for a signal of `sample_count` samples."""
    size_class = bisect.bisect([64, 2048, 4096, 8192, 16384], sample_count)
    divisor = (2, 8, 16, 32, 64, 128)[size_class]
    window_length = math.ceil(sample_count / divisor)
    overlap = math.floor(OVERLAP_FRACTION * window_length)
    hop = window_length - overlap
    return window_length, hop, math.ceil((sample_count - overlap) / hop)


def compute_spectral_features(signal: Array, remove_mean: bool) -> tuple[Array, Array]:
    """Return the instantaneous frequency in Hz and the spectral entropy (0 to 1), each `[N, frames, 1]`."""
    sample_count = signal.shape[1]
    if remove_mean:
        signal = signal - 128  # keeps the sum exact, so that a constant patch becomes exactly zero
        signal = signal - signal.sum(1) / sample_count
    window_length, hop, frame_count = compute_framing(sample_count)
    hops_per_frame = math.ceil(window_length / hop)
    row_count = frame_count + hops_per_frame
    rows = signal.pad((0, row_count * hop - sample_count)).reshape(row_count, hop)
    frames = graph.concatenate(
        [rows[:, hop_index : hop_index + frame_count] for hop_index in range(hops_per_frame)], axis=2
    )

    # Around the frame's centre, the window and the cosines are even and the sines odd, which halves the computation.
    half_length = math.ceil(window_length / 2)
    first_half = frames[..., :half_length]
    reversed_second_half = frames.take(range(window_length - 1, window_length - 1 - half_length, -1), axis=2)
    times = np.arange(half_length)[:, None] - (window_length - 1) / 2
    window = np.kaiser(window_length, KAISER_BETA)[:half_length, None] * np.where(times == 0, 0.5, 1)
    angles = times * np.linspace(0, np.pi, FREQUENCY_COUNT)
    real = (first_half + reversed_second_half) @ (window * np.cos(angles))
    imaginary = (first_half - reversed_second_half) @ (window * np.sin(angles))

    power = real.square() + imaginary.square() + EPSILON
    power_fractions = power / power.sum(-1)
    frequency = (power_fractions * np.linspace(0, SAMPLING_RATE_HZ / 2, FREQUENCY_COUNT)).sum(-1)
    return frequency, graph.entropy(power_fractions) * (1 / math.log2(FREQUENCY_COUNT))
