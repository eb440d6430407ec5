"""The accuracy on held-out Kather slides of ways to do less arithmetic in a ResNet-18 and a ViT-S.

python benchmarks/pruning.py DATA [resnet18] [vit-s]

Each slide is held out in turn. Features are computed in torch, and are reused from the output directory.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np
from histozoo.builtin.classifiers.discriminant import fit_discriminants
from histozoo.contract.fitting import Fold, compute_sample_weights
from histozoo.conversion.pruning import SHRINKAGE, cross_validate_features, select_cut
from protocols import KATHER_OPTIONS, parse_arguments

TILE_COUNTS = {"resnet18": 1600, "vit-s": 1000}
# Variants are named INPUT_SIZE/DEPTH. Each has its fraction of the whole network's multiplications.
RESNET_STAGE_COSTS = {1: 0.32, 2: 0.547, 3: 0.773, 4: 1}
COSTS = {
    "resnet18": {
        f"{size}/{stage}": cost * (size / 224) ** 2 for size in (112, 224) for stage, cost in RESNET_STAGE_COSTS.items()
    },
    "vit-s": {f"224/{depth}": depth / 12 for depth in range(1, 13)} | {"112/12": 0.24, "tome/12": 0.41},
}
MAX_CASCADE_DISAGREEMENT = 0.005
RIDGE_PENALTY = 0.03


def list_folds(slides: np.ndarray) -> list[Fold]:
    return [Fold(np.flatnonzero(slides != slide), np.flatnonzero(slides == slide)) for slide in np.unique(slides)]


def compute_margins(scores: np.ndarray) -> np.ndarray:
    return np.diff(np.sort(scores)[:, -2:])[:, 0]


class Experiment:
    def __init__(self, name: str, arrays: Mapping[str, np.ndarray]) -> None:
        self.costs = COSTS[name]
        self.labels = np.unique(arrays["labels"], return_inverse=True)[1]
        self.slides = np.unique(arrays["slides"], return_inverse=True)[1]
        self.whole_variant = max(self.costs, key=self.costs.__getitem__)
        self.features = {variant: arrays[variant] for variant in self.costs}
        if name == "vit-s":  # the whole network uses its class token, and the other variants their mean token
            self.features = {
                variant: np.hsplit(values, 2)[variant != self.whole_variant]
                for variant, values in self.features.items()
            }

    def compute_scores(self, variant: str, rows: np.ndarray) -> np.ndarray:
        """Return the class scores of all tiles, from a discriminant that is fitted on `rows`."""
        features = self.features[variant]
        weights = compute_sample_weights(self.labels[rows], self.slides[rows])
        mean, ((matrix, bias),) = fit_discriminants(features[rows], self.labels[rows], weights, [SHRINKAGE])
        return (features - mean) @ matrix + bias

    def run_refitted(self, variant: str, fold: Fold) -> tuple[np.ndarray, float]:
        """Return the classes of the held-out tiles, and their mean cost. So do the other `run_` methods."""
        return self.compute_scores(variant, fold.training)[fold.validation].argmax(1), self.costs[variant]

    def run_pruned(self, fold: Fold) -> tuple[np.ndarray, float]:
        """Select a variant as `optimize --prune` does, on the training slides alone."""
        rows = fold.training
        variants = sorted((name for name in self.costs if name in self.list_cuts()), key=self.costs.__getitem__)
        accuracies = {
            variant: cross_validate_features(
                self.features[variant][rows], self.labels[rows], self.slides[rows], list_folds(self.slides[rows])
            )
            for variant in (*variants, self.whole_variant)
        }
        return self.run_refitted(select_cut(accuracies, accuracies[self.whole_variant]), fold)

    def list_cuts(self) -> list[str]:
        return [name for name, cost in self.costs.items() if cost <= 0.8 and name not in ("112/12", "tome/12")]

    def run_cascade(self, variant: str, fold: Fold) -> tuple[np.ndarray, float]:
        """Imitate the whole network's scores by ridge regression, and pass the tiles with a small margin on to it."""
        rows = fold.training
        whole_scores = self.compute_scores(self.whole_variant, rows)
        whole_scores -= whole_scores.mean(axis=1, keepdims=True)
        features = self.features[variant]
        features = (features - features[rows].mean(0)) / features[rows].std(0).clip(1e-6)
        covariance = features[rows].T @ features[rows] + RIDGE_PENALTY * len(rows) * np.eye(features.shape[1])
        projection = np.linalg.solve(covariance, features[rows].T)
        targets = whole_scores[rows]
        scores = features @ (projection @ targets) + targets.mean(0)
        leverages = (features[rows] * projection.T).sum(axis=1, keepdims=True)
        left_out_scores = targets - (targets - scores[rows]) / (1 - leverages)
        wrong_margins = compute_margins(left_out_scores[left_out_scores.argmax(1) != targets.argmax(1)])
        threshold = np.sort(wrong_margins)[::-1][int(MAX_CASCADE_DISAGREEMENT * len(rows))]
        is_certain = compute_margins(scores[fold.validation]) > threshold
        classes = np.where(is_certain, scores[fold.validation].argmax(1), whole_scores[fold.validation].argmax(1))
        cost = self.costs[variant]
        remaining_cost = 1 - cost if variant.startswith("224") else 1  # an early exit's layers are not run again
        return classes, cost + remaining_cost * np.mean(~is_certain)

    def cross_validate(self, run_fold: Callable[[Fold], tuple[np.ndarray, float]]) -> tuple[np.ndarray, float]:
        classes = np.empty_like(self.labels)
        costs = np.empty(len(classes))
        for fold in list_folds(self.slides):
            classes[fold.validation], costs[fold.validation] = run_fold(fold)
        return classes, costs.mean()

    def iter_rows(self, variants: list[str]) -> Iterator[str]:
        expected, _ = self.cross_validate(partial(self.run_refitted, self.whole_variant))
        yield f"The whole network has an accuracy of {np.mean(expected == self.labels):.3f}."
        runs = {f"{variant}, refitted": partial(self.run_refitted, variant) for variant in variants}
        runs |= {f"{variant}, cascade": partial(self.run_cascade, variant) for variant in variants}
        for name, run_fold in (runs | {"--prune": self.run_pruned}).items():
            classes, cost = self.cross_validate(run_fold)
            gains = 100.0 * (classes == self.labels) - 100.0 * (expected == self.labels)
            change = f"{gains.mean():+.1f} ({gains.std() / len(gains) ** 0.5:.1f})"
            yield f"| {name} | {cost:.2f} | {change} | {np.mean(classes == expected):.0%} |"


def main() -> None:
    arguments = parse_arguments(__doc__, tuple(TILE_COUNTS))
    arguments.output.mkdir(parents=True, exist_ok=True)
    for name in arguments.methods:
        path = arguments.output / f"{name}.npz"
        if not path.exists():
            from reduced_networks import compute_features

            all_files = sorted(arguments.data.glob("kather2016/*/*.jpg"))
            files: list[Path] = list(np.random.default_rng(0).permutation(all_files)[: TILE_COUNTS[name]])
            slides = [re.search(KATHER_OPTIONS["group"], file.name)[1] for file in files]
            np.savez(path, labels=[file.parent.name for file in files], slides=slides, **compute_features(name, files))
        print(f"\n| {name} | Cost | Points of accuracy gained (standard error) | Same class |\n{'|---' * 4}|")
        variants = ["224/3", "112/3", "112/4"] if name == "resnet18" else ["224/4", "224/6", "112/12", "tome/12"]
        print(*Experiment(name, np.load(path)).iter_rows(variants), sep="\n", flush=True)


if __name__ == "__main__":
    main()
