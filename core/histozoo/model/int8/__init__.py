"""The int8 form of a float32 graph, which is derived from the calibration in the model card when a model is loaded."""
