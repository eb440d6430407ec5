"""Scaled conjugate gradient (Møller, Neural Networks 6:525, 1993), with the constants of MATLAB's `trainscg`."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]

PROBE_LENGTH = 5e-5
INITIAL_DAMPING = 5e-7
MIN_GRADIENT_NORM = 1e-6
MAX_DAMPING = 1e20


def iter_scg_steps(objective: Callable[[Vector], tuple[float, Vector]], weights: Vector) -> Iterator[Vector]:
    """Minimise `objective`, which returns a loss and its gradient. Yield the weights after each accepted step."""
    loss, gradient = objective(weights)
    direction = -gradient
    damping = INITIAL_DAMPING
    step_count = 0
    while np.linalg.norm(gradient) > MIN_GRADIENT_NORM:
        length_squared = float(direction @ direction)
        slope = float(-direction @ gradient)
        probe_step = PROBE_LENGTH / np.sqrt(length_squared)
        curvature = direction @ (objective(weights + probe_step * direction)[1] - gradient) / probe_step
        gain_ratio = -1.0
        while gain_ratio < 0:
            if damping > MAX_DAMPING or slope == 0:
                return  # any further decrease is below the rounding error
            if curvature + damping * length_squared <= 0:
                damping = -2 * curvature / length_squared
            damped_curvature = curvature + damping * length_squared
            trial_weights = weights + slope / damped_curvature * direction
            trial_loss, trial_gradient = objective(trial_weights)
            # The actual decrease of the loss, relative to the decrease that the quadratic model predicts.
            gain_ratio = float(2 * damped_curvature * (loss - trial_loss) / slope**2)
            if gain_ratio >= 0.75:
                damping /= 4
            elif gain_ratio < 0.25:
                damping += damped_curvature * (1 - gain_ratio) / length_squared
        step_count += 1
        is_restart = step_count % len(weights) == 0
        beta = 0 if is_restart else trial_gradient @ (trial_gradient - gradient) / slope
        weights = trial_weights
        loss = trial_loss
        gradient = trial_gradient
        direction = beta * direction - gradient
        yield weights
