"""The extractors, the classifier and their settings. Modules that are slow to import are loaded on first use."""

from abc import abstractmethod
from typing import TYPE_CHECKING, Annotated, Literal

from histozoo import Classifier, FeatureExtractor, HistozooError, Kind, PatchShape, graph
from pydantic import BeforeValidator, Field, PositiveInt

if TYPE_CHECKING:
    from histozoo import FitContext, Fitted, TrainingData
    from onnx import ModelProto

# The command line passes strings, which a Literal of integers would reject.
ParseInteger = BeforeValidator(lambda value: int(value) if isinstance(value, str) else value)

HARALICK_FEATURES = (
    "contrast",
    "energy",
    "entropy",
    "homogeneity",
    "variance",
    "sum_average",
    "sum_variance",
    "sum_entropy",
    "difference_variance",
    "difference_entropy",
)


class Cooccurrence(FeatureExtractor):
    """The base of the three extractors: co-occurrence matrices of a quantised image, at four angles."""

    levels: Annotated[Literal[8, 16, 32, 64], ParseInteger] = 8
    """The number of levels that the image is quantised to, and so the size of each matrix: 8, 16, 32 or 64."""
    matrices: Annotated[Literal[16, 32, 60], ParseInteger] = 16
    """The number of matrices: 16, 32 or 60, for four angles at each distance from 1 px to 4, 8 or 15 px."""
    form: Literal["concatenated", "per-matrix"] = "concatenated"
    """'concatenated' joins a patch's matrices into one feature vector. 'per-matrix' treats each matrix as a separate
    sample, as the paper does."""

    @property
    def kind(self) -> Kind:
        return Kind.VECTOR if self.form == "concatenated" else Kind.SET

    @abstractmethod
    def quantise_image(self, grey: graph.Array, mask: graph.Array | None) -> graph.Array:
        """Return the image of integer levels whose pixel pairs are counted. `mask` is the cell mask, if any."""

    def compute_matrix_features(self, counts: graph.Array) -> graph.Array:
        """Return the features, `[N, matrices, features]`, of the co-occurrence `counts`."""
        return graph.normalise(counts.reshape(self.matrices, self.levels**2))

    def list_matrix_feature_names(self) -> list[str]:
        return [f"p_{row}_{column}" for row in range(self.levels) for column in range(self.levels)]

    def graph(self, patch: PatchShape) -> ModelProto:
        max_distance_px = self.matrices // 4
        if min(patch.height, patch.width) <= max_distance_px:
            raise HistozooError(
                f"With matrices={self.matrices}, pixels up to {max_distance_px} px apart are paired, which needs "
                f"larger patches than {patch.width} x {patch.height} px. Increase --patch-size or use fewer matrices."
            )

        def compute_features(patches: graph.Array) -> graph.Array:
            mask = graph.cell_mask(patches)
            image = self.quantise_image(graph.grey(patches), mask)
            features = self.compute_matrix_features(
                graph.cooccurrence(image, self.levels, list(self._offsets.values()), mask)
            )
            return features if self.kind is Kind.SET else features.flatten()

        return graph.trace(compute_features, patch)

    def feature_names(self, patch: PatchShape) -> list[str]:
        names = self.list_matrix_feature_names()
        return names if self.kind is Kind.SET else [f"{offset}_{name}" for offset in self._offsets for name in names]

    @property
    def _offsets(self) -> dict[str, tuple[int, int]]:
        return graph.four_angles(range(1, self.matrices // 4 + 1))


class GradientDirection(Cooccurrence):
    """Co-occurrence matrices of the Sobel gradient's direction."""

    name = "gd-glcm"

    def quantise_image(self, grey: graph.Array, mask: graph.Array | None) -> graph.Array:
        from histozoo_gd_glcm import gradients

        return graph.direction_levels(*gradients.compute_sobel_gradient(grey), self.levels)


class GradientMagnitude(Cooccurrence):
    """Co-occurrence matrices of the Sobel gradient's magnitude."""

    name = "gm-glcm"

    def quantise_image(self, grey: graph.Array, mask: graph.Array | None) -> graph.Array:
        from histozoo_gd_glcm import gradients

        return gradients.quantise_magnitude(*gradients.compute_sobel_gradient(grey), self.levels, mask)


class Haralick(Cooccurrence):
    """Ten Haralick features of each co-occurrence matrix of the grey image."""

    name = "haralick"

    def quantise_image(self, grey: graph.Array, mask: graph.Array | None) -> graph.Array:
        return graph.quantise(grey, self.levels)

    def compute_matrix_features(self, counts: graph.Array) -> graph.Array:
        features = graph.haralick(counts)
        return graph.concatenate([features[name] for name in HARALICK_FEATURES], axis=2)

    def list_matrix_feature_names(self) -> list[str]:
        return list(HARALICK_FEATURES)


class Perceptron(Classifier):
    """A perceptron trained by scaled conjugate gradient. With several samples per patch, it averages their scores."""

    name = "mlp"
    accepts = frozenset({Kind.VECTOR, Kind.SET})

    hidden_layers: Annotated[int, Field(ge=0, le=2)] = 1
    """The number of hidden layers: 0 (a single-layer perceptron), 1 or 2. The second is half as wide as the first."""
    hidden_units: PositiveInt | None = None
    """The number of units in the first hidden layer. By default half the number of features, and at most 64 if each
    patch has one feature vector."""
    stopping: Literal["pooled", "one-fold"] = "pooled"
    """The early stopping rule. 'pooled' stops on the accuracy over all inner cross-validation folds, then refits on
    all data. 'one-fold' stops on the error of one fold and keeps the best weights, as the paper does."""
    patience: PositiveInt = 20
    """Stop after this many consecutive iterations without a better validation score. The paper uses 5."""
    max_iterations: PositiveInt = 1000
    """The maximum number of scaled conjugate gradient iterations."""

    def fit(self, data: TrainingData, context: FitContext) -> Fitted:
        from histozoo_gd_glcm.perceptron import fit_perceptron

        input_width = data.shape[-1]
        class_count = len(data.class_names)
        default_width = input_width // 2 if data.kind is Kind.SET else min(input_width // 2, 64)
        first_width = self.hidden_units or max(default_width, class_count)
        hidden_widths = [first_width, max(first_width // 2, class_count)][: self.hidden_layers]
        return fit_perceptron(
            data,
            context,
            [input_width, *hidden_widths, class_count],
            is_pooled=self.stopping == "pooled",
            patience=self.patience,
            max_iterations=self.max_iterations,
        )
