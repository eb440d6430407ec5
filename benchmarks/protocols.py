"""The datasets and evaluation protocols that the benchmarks and the pretrained models share."""

import argparse
import os
from pathlib import Path

import histozoo

METHODS = ("gd-glcm", "cmb-cnn", "tfts-lstm", "vgg16-svm", "sml-pnn", "timm")
NETWORK_METHODS = ("cmb-cnn", "tfts-lstm")  # these take minutes per fold
KATHER_OPTIONS = {"mpp": 0.495, "group": r"HE-(\d+)"}
# At half the resolution, a tile covers an entire gland.
GLAS_OPTIONS = {"mpp": 0.62, "model_mpp": 1.24, "patch_size": 150, "group": "patient ID"}


def parse_arguments(description: str, methods: tuple[str, ...] = METHODS) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the directory that contains the datasets")
    parser.add_argument("methods", nargs="*", default=methods)
    parser.add_argument("-o", "--output", type=Path, default=Path("benchmark-output"), help="results in it are reused")
    arguments = parser.parse_intermixed_args()
    os.environ["HISTOZOO_CACHE"] = str(arguments.output / "cache")
    return arguments


def evaluate_kather_by_slide(data_directory: Path, method: str, output_directory: Path) -> dict:
    if method in NETWORK_METHODS:
        protocol_name = "in-two-folds"
        fold_options = {"folds": 2}
    else:
        protocol_name = "by-slide"
        fold_options = {"leave_one_out": True}
    report_directory = output_directory / f"kather-{protocol_name}" / method
    results = histozoo.evaluate(
        data_directory / "kather2016", report_directory, method=method, **fold_options, **KATHER_OPTIONS
    )
    return results[method]


def evaluate_glas_by_patient(data_directory: Path, method: str, output_directory: Path) -> dict:
    report_directory = output_directory / "glas" / method
    return histozoo.evaluate(data_directory / "glas/Grade.csv", report_directory, method=method, **GLAS_OPTIONS)[method]
