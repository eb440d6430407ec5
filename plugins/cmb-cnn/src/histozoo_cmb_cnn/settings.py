"""The settings of the `cnn` classifier, which the component and its training code share."""

from typing import Annotated, Literal

from histozoo import Classifier
from pydantic import Field, PositiveFloat, PositiveInt


class CNNSettings(Classifier):
    standardise_tiles: bool = True
    """With stain augmentation, scale each tile to the same mean and standard deviation, so that pale and dark tiles
    look alike to the network."""
    readout: Literal["mean", "flatten"] = "mean"
    """The input of the dense layers. 'mean' averages the last feature map over the patch. 'flatten' keeps every
    position of it."""
    window: Annotated[float, Field(gt=0, le=1)] = 0.64
    """With readout 'mean', train on random crops of this fraction of the patch's width and height (at least 96 px)."""
    output_weights: Literal["uniform", "gaussian"] = "uniform"
    """The distribution of the output layer's initial weights. Other layers always use 'gaussian', as all layers do in
    the paper."""
    epochs: Annotated[int, Field(ge=2)] = 20
    """The maximum number of passes over the training data. The last quarter of them also trains on the validation
    fold, with a decreasing learning rate."""
    patience: PositiveInt = 8
    """Early stopping: skip to the last quarter of the epochs after this many epochs without a better validation
    score."""
    learning_rate: PositiveFloat = 0.01
    """The step size of the optimiser, stochastic gradient descent (SGD)."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """The momentum of SGD: the fraction of each weight update that is carried over to the next."""
    batch_size: PositiveInt = 32
    """The number of patches in each training step."""
