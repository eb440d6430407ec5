"""The accuracy of the cell detectors, pretrained and fine-tuned, and of every method as a cell classifier."""

import io
import tempfile
import time
from pathlib import Path

import histozoo
import numpy as np
import shapely
from histozoo.cells.contours import trace_labels
from histozoo.cells.matching import match_points
from PIL import Image
from protocols import parse_arguments
from training_sets import get_split

# Each dataset's glob pattern and pixel size in um. The Ki-67 dataset declares none, but was imaged at 40x.
DATASETS = {
    "nuinsseg": ("images/*.jpg", 0.25),
    "tnbc": ("images/*.jpg", 0.25),
    "puma": ("images/*.jpg", 0.453),
    "brca-m2c": ("*.jpg", 0.5),
    "dsb2018": ("images/*.jpg", None),
    "bitdepth": ("images/*.png", None),
    "monuseg": ("*.jpg", 0.25),
    "nuclei": ("*.jpg", 0.5),
    "ki67": ("*.jpg", 0.25),
    "nissl": ("images/*.tif", 0.346),
}
# The fold count and the scored folds. Fold 0 of `nuclei` (every second image) was used for development.
FINE_TUNING_FOLDS = {"monuseg": (2, [0, 1]), "nuclei": (2, [1]), "ki67": (3, [0, 1, 2]), "nissl": (3, [0, 1, 2])}
MAX_MATCH_DISTANCE_UM = 3
MAX_MATCH_DISTANCE_DIAMETERS = 0.4  # for datasets without a pixel size


def list_test_images(data_directory: Path, name: str) -> list[Path]:
    """Return the images of dataset `name`. Of a pretraining dataset, return only the held-out images."""
    images = sorted((data_directory / name).glob(DATASETS[name][0]))
    is_pretraining_dataset = name in ("nuinsseg", "tnbc", "puma", "brca-m2c", "dsb2018", "bitdepth")
    return [image for image in images if not is_pretraining_dataset or get_split(image) == "test"]


def read_annotation_shapes(image: Path) -> np.ndarray:
    if image.parent.name == "images":
        label_path = next(image.parent.parent.glob(f"labels/{image.stem}.*"))
        return trace_labels(np.asarray(Image.open(label_path), int)).polygons()
    if image.with_suffix(".csv").exists():
        return shapely.points(np.loadtxt(image.with_suffix(".csv"), delimiter=",", skiprows=1, usecols=(0, 1)))
    if image.with_suffix(".xml").exists():
        shapes = [annotation.geometry for annotation in histozoo.stream_annotations(image.with_suffix(".xml"))]
        return np.array([shape for shape in shapes if shape.area])
    return shapely.get_parts(
        [annotation.geometry for annotation in histozoo.stream_annotations(image.with_suffix(".geojson"))]
    )


def detect_cells(image: Path, **options: object) -> tuple[np.ndarray, float]:
    """Return the polygons that `detect` writes for `image`, and its CPU time in seconds."""
    with tempfile.TemporaryDirectory() as directory:
        start_seconds = time.process_time()
        path = Path(directory, "cells.geojson")
        histozoo.detect(image, path, workers=1, **options)
        seconds = time.process_time() - start_seconds
        return np.array([annotation.geometry for annotation in histozoo.stream_annotations(path)], object), seconds


def format_scores(annotations: list[np.ndarray], detections: list[np.ndarray], mpp: float | None) -> str:
    def compute_centroids(shapes: np.ndarray) -> np.ndarray:
        return shapely.get_coordinates(shapely.centroid(shapes))

    def count_overlap_matches(image_annotations: np.ndarray, image_detections: np.ndarray) -> int:
        """Count the annotations that a detection overlaps with an intersection over union above 0.5."""
        annotation_indices, detection_indices = shapely.STRtree(image_detections).query(image_annotations, "intersects")
        annotation_shapes = image_annotations[annotation_indices]
        detection_shapes = image_detections[detection_indices]
        intersections = shapely.area(shapely.intersection(annotation_shapes, detection_shapes))
        is_match = 3 * intersections > shapely.area(annotation_shapes) + shapely.area(detection_shapes)
        return len(set(annotation_indices[is_match]))

    def count_centroid_matches(image_annotations: np.ndarray, image_detections: np.ndarray) -> int:
        if mpp:
            max_distance_px = MAX_MATCH_DISTANCE_UM / mpp
        else:
            diameter_px = 2 * np.sqrt(np.median(shapely.area(image_annotations)) / np.pi)
            max_distance_px = MAX_MATCH_DISTANCE_DIAMETERS * diameter_px
        annotation_centroids = compute_centroids(image_annotations)
        match_indices = match_points(annotation_centroids, compute_centroids(image_detections), max_distance_px)
        return (match_indices >= 0).sum()

    match_count = sum(map(count_centroid_matches, annotations, detections, strict=True))
    detection_count = sum(map(len, detections))
    annotation_count = sum(map(len, annotations))
    total_count = detection_count + annotation_count
    text = f"F1 {2 * match_count / total_count:.3f}"
    text += f", precision {match_count / detection_count:.2f}, recall {match_count / annotation_count:.2f}"
    if median_area := np.median(shapely.area(np.concatenate(annotations))):
        overlap_count = sum(map(count_overlap_matches, annotations, detections, strict=True))
        text += f"; segmentation F1 {2 * overlap_count / total_count:.3f}"
        text += f", median area {np.median(shapely.area(np.concatenate(detections))) / median_area - 1:+.0%}"
    if len(annotations) < 5:
        text += f"; counts {list(map(len, detections))} for {list(map(len, annotations))}"
    return text


def compress_jpeg(pixels: np.ndarray) -> np.ndarray:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=80)
    return np.asarray(Image.open(file))


def fade_pixels(pixels: np.ndarray) -> np.ndarray:
    return (255.5 - 0.8 * (255 - pixels)).astype(np.uint8)


def evaluate_pretrained_detectors(data_directory: Path) -> None:
    for name, (_, mpp) in DATASETS.items():
        images = (
            list_test_images(data_directory, name)[1::2] if name == "nuclei" else list_test_images(data_directory, name)
        )
        annotations = list(map(read_annotation_shapes, images))
        pixels = [np.asarray(Image.open(image).convert("RGB")) for image in images]
        for detector in ("watershed", "unet") if mpp else ("unet",):
            detect_cells(images[0], mpp=mpp, detector=detector)  # keeps lazy imports out of the timing
            detections, seconds = zip(
                *(detect_cells(image, mpp=mpp, detector=detector) for image in images), strict=True
            )
            seconds_per_megapixel = sum(seconds) / sum(image_pixels.size / 3e6 for image_pixels in pixels)
            score_text = format_scores(annotations, list(detections), mpp)
            print(f"{name}, {detector}: {score_text}; {seconds_per_megapixel:.3f} CPU s per megapixel", flush=True)
        if not mpp:
            continue
        for label, transform in {"JPEG": compress_jpeg, "paler": fade_pixels}.items():
            count = sum(len(histozoo.detect(transform(image_pixels), mpp=mpp).centres) for image_pixels in pixels)
            print(f"  {label}: count {count / sum(map(len, detections)) - 1:+.1%}", flush=True)
        if changes := measure_orientation_changes(pixels, list(map(len, detections)), mpp):
            print(f"  rotated or flipped: count changes by {np.mean(changes):.1%}, at most {max(changes):.1%}")


def measure_orientation_changes(images: list[np.ndarray], counts: list[int], mpp: float) -> list[float]:
    """Return the relative change of each count of 100 cells or more after a 90 degree rotation, and after a flip."""
    return [
        abs(len(histozoo.detect(transform(pixels), mpp=mpp).centres) / count - 1)
        for pixels, count in zip(images, counts, strict=True)
        if count >= 100
        for transform in (np.rot90, np.fliplr)
    ]


def evaluate_fine_tuned_detectors(data_directory: Path, output_directory: Path) -> None:
    for name, (fold_count, scored_folds) in FINE_TUNING_FOLDS.items():
        images = list_test_images(data_directory, name)
        mpp = DATASETS[name][1]
        detections = {}
        seconds = []
        for fold in scored_folds:
            training_annotations = {
                image: [histozoo.Drawn(shape, "cell") for shape in read_annotation_shapes(image)]
                for index, image in enumerate(images)
                if index % fold_count != fold
            }
            model_path = output_directory / f"{name}-{fold}.onnx"
            start_seconds = time.process_time()
            card = histozoo.train(training_annotations, model_path, cells=True, fully_marked=True, mpp=mpp)
            seconds.append(round(time.process_time() - start_seconds))
            print(f"{name}, fold {fold}: {card.fine_tuning_report}", flush=True)
            detections |= {
                image: detect_cells(image, mpp=mpp, detector=str(model_path))[0] for image in images[fold::fold_count]
            }
        score_text = format_scores(list(map(read_annotation_shapes, detections)), list(detections.values()), mpp)
        print(f"{name}, fine-tuned in {seconds} CPU s: {score_text}", flush=True)


def evaluate_cell_classifiers(data_directory: Path, methods: list[str], output_directory: Path) -> None:
    """Evaluate all `methods` in one call per dataset, so that they share each fold's fine-tuned detector."""
    options = {"method": methods, "cells": True, "folds": 3}
    for name, dataset_options in {"ki67": {"fully_marked": True}, "nuclei": {"max_patches": 60}}.items():
        results = histozoo.evaluate(
            data_directory / name, output_directory / name, mpp=DATASETS[name][1], **options, **dataset_options
        )
        for method, metrics in results.items():
            low, high = metrics["intervals"]["balanced_accuracy"]
            text = f"{name}, {method}: balanced accuracy {metrics['balanced_accuracy']:.3f} ({low:.2f} to {high:.2f})"
            if counting := metrics.get("counting"):
                positive = counting["classes"]["positive"]
                class_counts = counting["classes"].values()
                automatic_fraction = positive["automatic"] / sum(counts["automatic"] for counts in class_counts)
                manual_fraction = positive["manual"] / sum(counts["manual"] for counts in class_counts)
                pooled_error = abs(automatic_fraction - manual_fraction)
                text += f"; positive fraction error {positive['share_error']:.1%}, pooled {pooled_error:.1%}"
            print(text, flush=True)


def main() -> None:
    arguments = parse_arguments(__doc__)
    evaluate_pretrained_detectors(arguments.data)
    evaluate_fine_tuned_detectors(arguments.data, arguments.output)
    evaluate_cell_classifiers(arguments.data, arguments.methods, arguments.output)


if __name__ == "__main__":
    main()
