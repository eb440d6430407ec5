"""Rank the named features by how well they separate the classes."""

import numpy as np

from histozoo.contract.kinds import Kind
from histozoo.evaluation.report.data import FeatureSeparation
from histozoo.extraction.features import Features

MAX_FEATURE_COUNT = 10
ROWS_PER_BLOCK = 256


def find_separating_features(features: Features) -> list[FeatureSeparation]:
    """Return the features with the largest between-class fraction of variance.

    The result is descriptive: it is computed from all the data, and no fit uses it.
    """
    if features.kind is Kind.IMAGE or features.extractor.pretrained_weights():
        return []
    labels = features.patches.labels
    class_count = len(features.patches.class_names)
    class_sums = np.zeros((class_count, len(features.names)))
    sum_of_squares = np.zeros(len(features.names))
    for rows in np.array_split(np.arange(len(labels)), len(labels) // ROWS_PER_BLOCK + 1):
        values = features.read(rows).reshape(len(rows), -1, len(features.names)).mean(axis=1, dtype=float)
        class_sums += np.eye(class_count)[labels[rows]].T @ values
        sum_of_squares += np.square(values).sum(axis=0)
    class_sizes = np.bincount(labels)
    mean = class_sums.sum(axis=0) / len(labels)
    standard_deviation = np.sqrt(np.maximum(sum_of_squares / len(labels) - mean**2, 1e-12))
    class_means = (class_sums / class_sizes[:, None] - mean) / standard_deviation
    explained_variance = class_sizes @ np.square(class_means) / len(labels)
    top_columns = np.argsort(-explained_variance, kind="stable")[:MAX_FEATURE_COUNT]
    return [
        FeatureSeparation(features.names[column], float(explained_variance[column]), class_means[:, column].tolist())
        for column in top_columns
    ]
