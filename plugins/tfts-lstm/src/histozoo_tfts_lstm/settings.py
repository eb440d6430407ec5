"""The settings of the `lstm` classifier, which the component and its training code share."""

from typing import Annotated, Literal

from histozoo import Classifier
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt


class LSTMSettings(Classifier):
    units: PositiveInt = 100
    """The number of LSTM units in each direction."""
    readout: Literal["mean", "final"] = "mean"
    """The input of the dense layer. 'mean' averages the LSTM's outputs over the sequence. 'final' uses the last state
    of each direction."""
    window: Annotated[float, Field(gt=0, le=1)] = 0.25
    """With readout 'mean', train on random crops of this fraction of each sequence (at least 128 time steps)."""
    epochs: Annotated[int, Field(ge=2)] | None = 20
    """The maximum number of passes over the training data. None uses the paper's: 80 for two classes, else 180."""
    stopping: Literal["early", "never"] = "early"
    """'early' stops early and restores the best weights; the last quarter of the epochs then also trains on the
    validation fold. 'never' runs all epochs at a constant learning rate on uncropped sequences, as the paper does."""
    patience: PositiveInt = 8
    """With stopping 'early', skip to the last quarter of the epochs after this many epochs without a better validation
    score."""
    batch_size: PositiveInt = 32
    """The number of patches in each training step. The paper uses 150."""
    learning_rate: PositiveFloat = 0.01
    """The step size of the Adam optimiser."""
    l2: NonNegativeFloat = 1e-4
    """The strength of the L2 regularisation (weight decay)."""
    class_modeling: bool = False
    """Train on all patches of one class, and on copies of a single patch of each other class, as the paper does.
    Validation always uses all its patches."""
    modeled_class: str | None = None
    """The class whose patches are all used in class modeling, by default the first. Setting it enables class
    modeling."""
