"""Stain normalisation in the extractor's graph compared with stain augmentation, on unseen Kather-2016 slides."""

from pathlib import Path

import histozoo
import numpy as np
from histozoo import graph
from histozoo.evaluation.comparison import compare_methods
from histozoo.evaluation.cross_validation import cross_validate_method
from histozoo.evaluation.protocols import build_protocol
from histozoo.extraction.features import Features
from histozoo.options.commands import EvaluateOptions
from histozoo.slides.colour.stain_augmentation import STAIN_MATRIX, UNMIXING_MATRIX
from histozoo.tasks.selection import choose_task
from histozoo.training.trainer import Trainer
from histozoo.zoo.registry import Registry
from histozoo_sml_pnn import TextureAndColour
from protocols import KATHER_OPTIONS, parse_arguments
from robustness import format_header, format_row

TILE_COUNT = 600
FOLD_COUNT = 3
TARGET_DENSITY = 0.6
MIN_DENSITY = 0.15  # keeps normalisation from amplifying background into tissue


def normalise_stains(patches: graph.Array) -> graph.Array:
    """Scale haematoxylin and eosin to `TARGET_DENSITY` in each tile, as Macenko et al. (2009) do per image."""
    height, width = patches.shape[2:]
    density = -((patches.reshape(3, height * width).transpose(0, 2, 1) + 4) * (1 / 259)).log()
    concentrations = density @ UNMIXING_MATRIX
    rms_concentrations = concentrations.square().mean(1).sqrt().clip(MIN_DENSITY)
    # The third channel is the residual, whose gain is 1.
    gains = TARGET_DENSITY / rms_concentrations * np.array([1, 1, 0]) + np.array([0, 0, 1])
    intensities = ((concentrations * gains) @ -STAIN_MATRIX).exp() * 259 - 4
    return intensities.clip(0, 255).round().transpose(0, 2, 1).reshape(3, height, width)


class NormalisedExtractor(TextureAndColour):
    def graph(self, patch: histozoo.PatchShape):
        return graph.chain(graph.trace(normalise_stains, patch), super().graph(patch))


def link_tile_subset(data_directory: Path, output_directory: Path, count: int) -> Path:
    tiles = sorted(data_directory.glob("kather2016/*/*.jpg"))
    directory = output_directory / f"kather-{count}"
    if directory.exists():
        return directory
    for index in np.random.default_rng(0).permutation(len(tiles))[:count]:
        link = directory / tiles[index].parent.name / tiles[index].name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(tiles[index].resolve())
    return directory


def main() -> None:
    arguments = parse_arguments(__doc__)
    task = choose_task()
    options = EvaluateOptions(method="sml+lda", folds=FOLD_COUNT, **KATHER_OPTIONS)
    method_config = Registry().configure_method("sml+lda")
    patches = task.extract_patches(
        task.read_dataset(link_tile_subset(arguments.data, arguments.output, TILE_COUNT), options), options
    )
    protocol = build_protocol(patches, options)
    print(format_header())
    for label, extractor in {"TextureAndColour": TextureAndColour(), "Normalised": NormalisedExtractor()}.items():
        features = Features(extractor, patches, options.monitor)
        for stain_augmentation in ("never", "always"):
            trainer = Trainer(
                features, method_config.classifier, 0, options.monitor, stain_augmentation=stain_augmentation
            )
            outcome = cross_validate_method(trainer, method_config, protocol, arguments.output / "normaliser")
            (result,) = compare_methods(patches, patches.class_names, patches.labels, protocol, {"sml": outcome}, 0)
            print(format_row(f"{label}, {stain_augmentation}", result.metrics), flush=True)


if __name__ == "__main__":
    main()
