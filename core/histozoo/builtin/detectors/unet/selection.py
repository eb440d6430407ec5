"""Select the pretrained detector, fitted thresholds or fine-tuned weights, by their scores on held-out images."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from histozoo.builtin.detectors.unet.graph_editing import blend_weights, build_adjusted_graph
from histozoo.builtin.detectors.unet.labels import Maps
from histozoo.builtin.detectors.unet.thresholds import fit_inside_shift, shift_logits
from histozoo.builtin.detectors.unet.validation import DetectionScore, Split, count_cells, fit_centre_shift, score_maps
from histozoo.cells.maps import StoredDetector
from histozoo.contract.fitting import FitContext, MarkedImage
from histozoo.utils.threads import limit_threads

# The step count of one split grows with the square root of its cell count, up to a maximum for all splits together.
STEPS_AT_100_CELLS = 60
MIN_STEP_COUNT = 30
MAX_TOTAL_STEP_COUNT = 300
EARLY_CHECK_FRACTION = 0.4  # of the steps
MIN_EARLY_CHECK_STEP = 40
# Interpolation factors from the pretrained to the fine-tuned weights. Interpolated weights often generalise better to
# other images than the fine-tuned weights do (Wortsman et al., CVPR 2022).
FINE_TUNED_FRACTIONS = (0.5, 1.0)


@dataclass(frozen=True)
class Candidate:
    weights: bytes
    shifts: tuple[float, float]
    """For the logits of the centre map and the inside map."""
    score: DetectionScore


@dataclass
class CandidateSelector:
    """Compares variants of the serialised ONNX model `weights` on the held-out images of `splits`."""

    weights: bytes
    stain: str
    splits: Sequence[Split]
    max_distance_px: float
    """Between an annotation and the centroid of its cell."""

    def choose_step_count(self) -> int:
        cell_count = max(count_cells(split.training) for split in self.splits)
        step_count = max(round(STEPS_AT_100_CELLS * (cell_count / 100) ** 0.5), MIN_STEP_COUNT)
        return min(step_count, MAX_TOTAL_STEP_COUNT // len(self.splits))

    def select_candidate(self, step_count: int, context: FitContext) -> tuple[Candidate, str]:
        """Fine-tune for at most `step_count` steps. Return the best candidate, and a report for the user."""
        maps = self._predict_maps([self.weights] * len(self.splits))
        pretrained = Candidate(self.weights, (0, 0), score_maps(self._held_out_images, maps, self.max_distance_px))
        calibrated = self._calibrate_weights(self.weights, maps)
        selected = pretrained
        decision = "The pretrained detector is kept unchanged, because nothing was clearly better"
        score_texts = [f"pretrained: {pretrained.score}", f"fitted thresholds: {calibrated.score}"]
        if calibrated.score.is_better_than(pretrained.score):
            selected = calibrated
            decision = "The pretrained weights are kept with fitted thresholds, which scored clearly better"
        if step_count:
            fine_tuned, completed_step_count = self._fine_tune(step_count, selected.score, context)
            score_texts.append(f"fine-tuned for {completed_step_count} steps: {fine_tuned.score}")
            if fine_tuned.score.is_better_than(pretrained.score) and (
                fine_tuned.score.objective > selected.score.objective
            ):
                selected = fine_tuned
                decision = "The fine-tuned weights are used, because they scored clearly better"
        source_count = pretrained.score.source_count
        sample_text = (
            f"{pretrained.score.cell_count:,} held-out cells of {source_count} image{'s' * (source_count > 1)}"
        )
        return selected, f"{decision} on {sample_text} ({'; '.join(score_texts)})."

    def _fine_tune(self, step_count: int, baseline: DetectionScore, context: FitContext) -> tuple[Candidate, int]:
        """Return the best interpolation and the number of steps run. Stop early if there is no gain over `baseline`."""
        from histozoo.builtin.detectors.unet.fine_tuning import FineTuner

        tuners = [FineTuner(self.weights, split.training, step_count, context.seed) for split in self.splits]
        early_check_step = round(EARLY_CHECK_FRACTION * step_count)
        with limit_threads(), context.monitor.stage("Fine-tuning the detector", step_count, "step") as advance:
            for step in range(1, step_count + 1):
                for tuner in tuners:
                    tuner.run_step()
                advance(1)
                if step == early_check_step >= MIN_EARLY_CHECK_STEP:
                    candidate = self._interpolate_weights([tuner.export_weights() for tuner in tuners], 0.5)
                    if candidate.score.objective <= baseline.objective:
                        return candidate, step
        split_weights = [tuner.export_weights() for tuner in tuners]
        candidates = [self._interpolate_weights(split_weights, fraction) for fraction in FINE_TUNED_FRACTIONS]
        return max(candidates, key=lambda candidate: candidate.score.objective), step_count

    def _interpolate_weights(self, split_weights: Sequence[bytes], fraction: float) -> Candidate:
        """Score each split's weights on its own held-out images. The candidate has the mean of all splits."""
        maps = self._predict_maps([blend_weights(self.weights, [weights], fraction) for weights in split_weights])
        return self._calibrate_weights(blend_weights(self.weights, split_weights, fraction), maps)

    def _calibrate_weights(self, weights: bytes, maps: Sequence[Maps]) -> Candidate:
        centre_shift = fit_centre_shift(self._held_out_images, maps, self.max_distance_px)
        shifts = centre_shift, fit_inside_shift(self._held_out_images, maps, centre_shift)
        shifted_maps = [shift_logits(image_maps, *shifts) for image_maps in maps]
        return Candidate(weights, shifts, score_maps(self._held_out_images, shifted_maps, self.max_distance_px))

    def _predict_maps(self, split_weights: Sequence[bytes]) -> list[Maps]:
        return [
            image_maps
            for weights, split in zip(split_weights, self.splits, strict=True)
            for image_maps in predict_maps(weights, self.stain, split.held_out)
        ]

    @cached_property
    def _held_out_images(self) -> list[MarkedImage]:
        return [image for split in self.splits for image in split.held_out]


def predict_maps(weights: bytes, stain: str, images: Sequence[MarkedImage]) -> list[Maps]:
    detector = StoredDetector(content=build_adjusted_graph(weights, stain).SerializeToString())
    return [detector.maps(image.pixels) for image in images]
