"""The tile task: a grid over the tissue is classified and summed by area."""
