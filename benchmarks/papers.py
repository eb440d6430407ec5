"""Each method compared with its `-paper` variant on the random split of Kather-2016, without stain augmentation."""

from accuracy import evaluate_kather_random_split
from protocols import parse_arguments

# The training tiles per class for both variants, or None for all. At 256 px the CNN is slow on a CPU.
TILES_PER_CLASS = {"gd-glcm": None, "cmb-cnn": 100, "tfts-lstm": None, "vgg16-svm": None, "sml-pnn": None}


def main() -> None:
    arguments = parse_arguments(__doc__, tuple(TILES_PER_CLASS))
    print("| Method | Training tiles of each class | Accuracy |\n|---|---|---|")
    for name in arguments.methods:
        tiles_per_class = TILES_PER_CLASS[name]
        for method in (f"{name}-paper", name):
            metrics = evaluate_kather_random_split(
                arguments.data, method, arguments.output, tiles_per_class, stain_augmentation="never"
            )
            print(f"| `{method}` | {tiles_per_class or 'all'} | {metrics['accuracy']:.3f} |", flush=True)


if __name__ == "__main__":
    main()
