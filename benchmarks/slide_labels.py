"""Multiple-instance learning: each aggregator's AUC on unseen patients, and the peak memory for a large study.

python benchmarks/slide_labels.py DATA [METHOD ...] [--studies lesions,glas,ucsb,memory] [--aggregators chosen,max]
"""

import argparse
import csv
import os
import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image
from timing import HISTOZOO_EXECUTABLE, time_command

SLIDES_PER_SOURCE = 10
ROW_COUNT = 10
COLUMN_COUNT = 20
TUMOUR_CLASS = "01_TUMOR"
# Two classes are excluded: complex stroma contains tumour cells, and empty tiles are not tissue.
HEALTHY_CLASSES = ("02_STROMA", "04_LYMPHO", "05_DEBRIS", "06_MUCOSA", "07_ADIPOSE")
SIMULATED_SLIDE_COUNT = 200
SIMULATED_TILE_COUNT = 20_000
SIMULATED_FEATURE_COUNT = 136


def write_labels(path: Path, rows: list[tuple[str, str, str]]) -> Path:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("image", "label", "patient"), *rows])
    return path


def assemble_lesion_slides(kather_directory: Path, directory: Path) -> Path:
    """Write slides of Kather tiles, and return the path of their label table.

    Each slide has a random mixture of tissue classes from one source slide, which is its patient. In every second
    slide, 2 to 5% of the tiles are tumour.
    """
    table_path = directory / "labels.csv"
    if table_path.exists():
        return table_path
    directory.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    rows = []
    paths_by_source = defaultdict(list)
    class_directories = [kather_directory / name for name in (TUMOUR_CLASS, *HEALTHY_CLASSES)]
    for path in sorted(path for class_directory in class_directories for path in class_directory.iterdir()):
        paths_by_source[re.search(r"HE-\d+", path.name)[0]].append(path)
    for source, paths in sorted(paths_by_source.items()):
        tumour = [path for path in paths if path.parent.name == TUMOUR_CLASS]
        healthy = [path for path in paths if path.parent.name != TUMOUR_CLASS]
        for index in range(SLIDES_PER_SOURCE):
            lesion_tile_count = round(ROW_COUNT * COLUMN_COUNT * rng.uniform(0.02, 0.05)) * (index % 2)
            healthy_tile_count = ROW_COUNT * COLUMN_COUNT - lesion_tile_count
            class_weights = rng.dirichlet([2] * len(HEALTHY_CLASSES))
            tile_weights = class_weights[[HEALTHY_CLASSES.index(path.parent.name) for path in healthy]]
            tile_paths = list(rng.choice(healthy, healthy_tile_count, p=tile_weights / tile_weights.sum()))
            start = rng.integers(len(tile_paths))
            tile_paths[start:start] = rng.choice(tumour, lesion_tile_count)
            tiles = np.array([np.asarray(Image.open(path)) for path in tile_paths])
            tiles = tiles.reshape(ROW_COUNT, COLUMN_COUNT, 150, 150, 3)
            name = f"{source}-{index}.tif"
            tifffile.imwrite(directory / name, np.hstack(np.hstack(tiles)), tile=(256, 256))
            rows.append((name, "tumour" if lesion_tile_count else "healthy", source))
    return write_labels(table_path, rows)


def simulate_features(directory: Path) -> Path:
    """Write feature files of noise, with 2% shifted tiles in every second slide. Return their label table's path."""
    import h5py

    table_path = directory / "labels.csv"
    if table_path.exists():
        return table_path
    directory.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    rows = []
    for index in range(SIMULATED_SLIDE_COUNT):
        features = rng.standard_normal((SIMULATED_TILE_COUNT, SIMULATED_FEATURE_COUNT), np.float32)
        shifted_count = SIMULATED_TILE_COUNT // 50 if index % 2 else 0
        features[:shifted_count, :16] += 1.5
        features[:, :16] += rng.normal(0, 0.2)
        name = f"{index}.h5"
        with h5py.File(directory / name, "w") as file:
            file["features"] = features
            file["coords"] = 256 * np.c_[np.divmod(np.arange(SIMULATED_TILE_COUNT), 200)]
        rows.append((name, "tumour" if index % 2 else "healthy", f"p{index}"))
    return write_labels(table_path, rows)


def measure_memory(output_directory: Path, aggregator: str) -> None:
    table_path = simulate_features(output_directory / "large")
    report_directory = output_directory / "large-report"
    command = [
        HISTOZOO_EXECUTABLE,
        "evaluate",
        table_path,
        "--method",
        "stored+lda",
        "--folds",
        2,
        "-o",
        report_directory,
    ]
    if aggregator != "chosen":
        command += ["--aggregator", aggregator]
    timing = time_command(command, report_directory)
    gigabytes = 4 * SIMULATED_SLIDE_COUNT * SIMULATED_TILE_COUNT * SIMULATED_FEATURE_COUNT / 2**30
    print(
        f"{gigabytes:.1f} GB of features: {timing.peak_mb:.0f} MB at the peak, {timing.cpu_seconds:.0f} CPU s",
        flush=True,
    )


def score_tile_averaging(report_directory: Path) -> str:
    """Format the AUC and accuracy of each slide's mean tile probability. These studies test every tile."""
    import pandas as pd
    from sklearn.metrics import roc_auc_score

    tiles = pd.read_csv(report_directory / "predictions.csv")
    column = tiles.filter(like="prob_").columns[-1]
    images = tiles.assign(truth="prob_" + tiles["label"] == column).groupby("path")[["truth", column]].mean()
    is_positive = images["truth"] > 0
    probabilities = images[column]
    return f"{roc_auc_score(is_positive, probabilities):.3f} | {(is_positive == (probabilities > 0.5)).mean():.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the directory that contains the datasets")
    parser.add_argument("methods", nargs="*", default=["timm"])
    parser.add_argument("--studies", default="lesions,glas,ucsb,memory")
    parser.add_argument("--aggregators", default="chosen")
    parser.add_argument("-o", "--output", type=Path, default=Path("benchmark-output"), help="results in it are reused")
    arguments = parser.parse_intermixed_args()
    data_directory = arguments.data
    output_directory = arguments.output / "slide-labels"
    study_names = arguments.studies.split(",")
    os.environ["HISTOZOO_CACHE"] = str(arguments.output / "cache")
    if "memory" in study_names:
        measure_memory(output_directory, arguments.aggregators.split(",")[0])

    # Imported only now, since the peak memory of a timed command starts from that of its parent.
    import histozoo
    from protocols import GLAS_OPTIONS, KATHER_OPTIONS

    studies = {
        "lesions": lambda: (
            assemble_lesion_slides(data_directory / "kather2016", output_directory / "lesions"),
            {"mpp": KATHER_OPTIONS["mpp"], "patch_size": 150},
        ),
        "glas": lambda: (data_directory / "glas/Grade.csv", GLAS_OPTIONS),
        "ucsb": lambda: (data_directory / "ucsb-breast", {"patch_size": 224, "group": r"ytma\d+_\d+"}),
    }
    columns = [
        "Study",
        "Method",
        "Aggregators of the folds",
        "AUC",
        "Accuracy",
        "AUC, averaging",
        "Accuracy, averaging",
    ]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for study in study_names:
        if study not in studies:
            continue
        source, options = studies[study]()
        for method in arguments.methods:
            for name in arguments.aggregators.split(","):
                directory = output_directory / f"{study}-{method}-{name}"
                aggregator = None if name == "chosen" else name
                metrics = histozoo.evaluate(source, directory, method=method, aggregator=aggregator, **options)[method]
                auc = "{:.3f} ({:.2f} to {:.2f})".format(metrics["auc"], *metrics["intervals"]["auc"])
                aggregator_counts = ", ".join(f"{key} {count}" for key, count in metrics["aggregators"].items())
                scores = f"{auc} | {metrics['accuracy']:.3f} | {score_tile_averaging(directory)}"
                print(f"| {study} | `{method}` | {aggregator_counts} | {scores} |", flush=True)


if __name__ == "__main__":
    main()
