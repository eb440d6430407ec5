"""TF-TS LSTM: an image read as a time series, texture features along it, and a bidirectional LSTM."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from histozoo import Classifier, FeatureExtractor, HistozooError, Kind, Method, PatchShape, Pretrained, graph, hookimpl
from pydantic import Field

from histozoo_tfts_lstm.feature_names import DENSITY_FEATURES
from histozoo_tfts_lstm.settings import LSTMSettings

if TYPE_CHECKING:
    from histozoo import FitContext, Fitted, TrainingData
    from onnx import ModelProto

CITATION = (
    "Pham, Time-frequency time-space long short-term memory networks for image classification of "
    "histopathological tissue. Scientific Reports (2021)."
)
# Above the maximum, MATLAB's spectrogram uses another framing rule. The recurrence plots also grow quadratically.
PIXEL_COUNT_RANGE = (64, 84_000)


class TimeFrequencyTimeSpace(FeatureExtractor):
    """Instantaneous frequency, spectral entropy and two fuzzy-recurrence entropies along the columns."""

    name = "tfts"

    optical_density: bool = True
    """For tiles, compute the feature sequences from optical density and add nine more, which makes the model robust
    to pale stains. False uses the paper's four sequences of grey values. Cells always use those four."""
    remove_mean: bool = False
    """Subtract the signal's mean before computing the spectrogram, which the mean otherwise dominates."""
    clustering_iterations: Annotated[int, Field(ge=1, le=100)] = 30
    """The number of fuzzy c-means clustering iterations for each recurrence plot."""

    @property
    def kind(self) -> Kind:
        return Kind.SEQUENCE

    def graph(self, patch: PatchShape) -> ModelProto:
        from histozoo_tfts_lstm.density import compute_density_sequences, compute_optical_density
        from histozoo_tfts_lstm.recurrence import compute_recurrence_entropies
        from histozoo_tfts_lstm.spectrum import compute_framing, compute_spectral_features

        if not PIXEL_COUNT_RANGE[0] <= patch.height * patch.width <= PIXEL_COUNT_RANGE[1]:
            raise HistozooError(
                f"tfts needs patches of {PIXEL_COUNT_RANGE[0]} to {PIXEL_COUNT_RANGE[1]:,} pixels (289 x 289), not "
                f"{patch.width} x {patch.height} px. Choose another size with --patch-size."
            )

        def compute_features(patches: graph.Array) -> graph.Array:
            signal = graph.grey(graph.faded(patches, 1)).transpose(0, 2, 1).flatten()
            frame_count = compute_framing(signal.shape[1])[2]
            if not self._should_use_density(patch):
                spectral_sequences = compute_spectral_features(signal, self.remove_mean)
                spatial_sequences = compute_recurrence_entropies(
                    signal, frame_count, self.clustering_iterations, are_ties_recurrent=True
                )
                return graph.concatenate([*spectral_sequences, *spatial_sequences], axis=2)
            density = compute_optical_density(signal)
            frequency, entropy = compute_spectral_features(density, self.remove_mean)
            spatial_sequences = compute_recurrence_entropies(
                density, frame_count, self.clustering_iterations, are_ties_recurrent=False
            )
            density_sequences = compute_density_sequences(density, patch.height, frame_count)
            return graph.concatenate([frequency.log(), entropy, *spatial_sequences, *density_sequences], axis=2)

        return graph.trace(compute_features, patch)

    def feature_names(self, patch: PatchShape) -> list[str]:
        entropies = ["spectral_entropy", "recurrence_image_entropy", "recurrence_entropy"]
        if self._should_use_density(patch):
            return ["log_instantaneous_frequency", *entropies, *DENSITY_FEATURES]
        return ["instantaneous_frequency", *entropies]

    def _should_use_density(self, patch: PatchShape) -> bool:
        # A cell patch has a fourth channel, and its white surroundings would dominate the mean and the deviation.
        return self.optical_density and patch.channels == 3


class BidirectionalLSTM(LSTMSettings):
    """One bidirectional LSTM layer and one dense layer, trained by Adam."""

    name = "lstm"
    accepts = frozenset({Kind.SEQUENCE})
    costly = True

    def fit(self, data: TrainingData, context: FitContext) -> Fitted:
        from histozoo_tfts_lstm.network import fit_lstm

        return fit_lstm(self, data, context)


@hookimpl
def histozoo_extractors() -> list[type[FeatureExtractor]]:
    return [TimeFrequencyTimeSpace]


@hookimpl
def histozoo_classifiers() -> list[type[Classifier]]:
    return [BidirectionalLSTM]


@hookimpl
def histozoo_methods() -> list[Method]:
    summary = "The grey image read as a time series, texture features along it, and a bidirectional LSTM."
    return [
        Method("tfts-lstm", summary, CITATION, "tfts", "lstm"),
        Method(
            "tfts-lstm-paper",
            "TF-TS LSTM as published, with class modeling: it trains on only one patch of each class except the first.",
            CITATION,
            "tfts",
            "lstm",
            {
                "optical_density": False,
                "readout": "final",
                "epochs": None,
                "stopping": "never",
                "batch_size": 150,
                "class_modeling": True,
            },
            stain_augmentation=False,
        ),
    ]


@hookimpl
def histozoo_models() -> list[Pretrained]:
    name = "tfts-lstm.kather2016"
    summary = "Eight tissue classes in colorectal cancer, H&E."
    return [Pretrained(name, summary, Path(__file__).with_name(f"{name}.onnx"))]
