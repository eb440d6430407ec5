"""Directories of many photos: the time of `infer` and `predict`, and how matching files to photos scales.

python benchmarks/many_files.py DATA [finding] [photos] [--photos 1000] [--files 2000] [-o benchmark-output]
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from timing import HISTOZOO_EXECUTABLE, build_if_missing, time_command

MODEL = "gd-glcm.kather2016"
SLIDE_SIZE_PX = 6144
PHOTO_SHAPE = (600, 800)
GEOJSON_CONTENT = (
    '{"type": "Feature", "geometry": {"type": "Point", "coordinates": [1, 1]}, "properties": {}}' + " " * 20
)
CSV_CONTENT = "x,y\n1,1\n"
STUDY_SEARCHES = ("train", "--detections", "--samples")
# For each study layout: the path templates of a photo and of its annotation file, and the searches to time.
LAYOUTS = {
    "Annotations beside the photos": ("{}.jpg", "{}.geojson", STUDY_SEARCHES),
    "Tables of points beside the photos": ("{}.jpg", "{}.csv", ["stream_annotations"]),
    "A directory per photo, identical file names": ("{}/image.jpg", "{}/image.geojson", STUDY_SEARCHES),
    "A directory per photo, with annotations.geojson": ("{0}/{0}.jpg", "{}/annotations.geojson", ["train"]),
}


def write_photos(data_directory: Path, directory: Path, photo_count: int) -> None:
    import histozoo
    import numpy as np
    from kather_slide import assemble_slide
    from PIL import Image

    with tempfile.TemporaryDirectory() as temporary_directory:
        slide_path = Path(temporary_directory, "slide.svs")
        assemble_slide(data_directory / "kather2016", slide_path, SLIDE_SIZE_PX)
        with histozoo.open_slide(slide_path) as slide:
            pixels = slide.levels[0].read(0, 0, SLIDE_SIZE_PX, SLIDE_SIZE_PX)
    directory.mkdir()
    corners = np.random.default_rng(0).integers(SLIDE_SIZE_PX // 4, SLIDE_SIZE_PX // 2, (photo_count, 2))
    for photo_index, (y, x) in enumerate(corners):
        photo = Image.fromarray(pixels[y : y + PHOTO_SHAPE[0], x : x + PHOTO_SHAPE[1]])
        photo.save(directory / f"{photo_index}.jpg", quality=90)


def time_photo_commands(arguments: argparse.Namespace) -> None:
    directory = arguments.output.absolute() / f"many-files/{arguments.photos}-photos"
    build_if_missing(
        directory, sys.executable, __file__, arguments.data, "--photos", arguments.photos, "--cut-into", directory
    )
    output_directory = directory.with_name("output")
    seconds = {}
    for command, name in (("predict", "table.csv"), ("infer", "results")):
        seconds[command] = time_command(
            [HISTOZOO_EXECUTABLE, command, MODEL, directory, "--mpp", 0.5, "-o", output_directory / name],
            output_directory,
        ).cpu_seconds
    print("| Photos | `predict`, CPU s | `infer`, CPU s | Ratio |\n|---|---|---|---|")
    predict_seconds, infer_seconds = seconds.values()
    ratio = infer_seconds / predict_seconds
    print(f"| {arguments.photos:,} | {predict_seconds:.1f} | {infer_seconds:.1f} | {ratio:.2f} |\n")


def prepare_searches(
    directory: Path, photo_count: int, photo_template: str, annotation_template: str
) -> dict[str, Callable[[], int]]:
    """Write a study, and return the searches by name. Each returns the number of photos that it matched."""
    from histozoo.annotations.matching import AnnotationIndex, find_sibling_image
    from histozoo.datasets.loaders.annotated_regions import list_annotation_files
    from histozoo.slides.discovery import find_images
    from histozoo.tables.sample_sheet import SampleSheet
    from histozoo.tables.sidecars import SidecarIndex

    for photo_index in range(photo_count):
        for name, text in (
            (photo_template, ""),
            (annotation_template, CSV_CONTENT if annotation_template.endswith("csv") else GEOJSON_CONTENT),
        ):
            path = directory / "study" / name.format(f"p{photo_index}")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
    rows = (
        f"{photo_template.format(f'p{photo_index}')},animal{photo_index % 20}\n" for photo_index in range(photo_count)
    )
    sample_sheet_path = directory / "samples.csv"
    sample_sheet_path.write_text("image,animal\n" + "".join(rows))
    directory = directory / "study"

    def search_training_annotations() -> int:
        index = AnnotationIndex(find_images([directory]), directory)
        return sum(bool(index.find_images(file)) for file in list_annotation_files(directory))

    def search_detections() -> int:
        images = find_images([directory])
        return len(set(map(SidecarIndex.from_detections(directory, images).find_file, images)))

    def search_sample_sheet() -> int:
        return len(SampleSheet(sample_sheet_path).assign_all_images(find_images([directory])).patients)

    def search_sibling_images() -> int:
        return sum(bool(find_sibling_image(file)) for file in directory.glob("*.csv"))

    return {
        "train": search_training_annotations,
        "--detections": search_detections,
        "--samples": search_sample_sheet,
        "stream_annotations": search_sibling_images,
    }


def time_searches(arguments: argparse.Namespace) -> None:
    photo_counts = arguments.files // 2, arguments.files * 5  # each photo has one annotation file
    file_columns = f"{2 * photo_counts[0]:,} files, CPU s | {2 * photo_counts[1]:,}"
    print(f"| Layout | Search | {file_columns} | Ratio |\n|---|---|---|---|---|")
    for layout, (photo_template, annotation_template, names) in LAYOUTS.items():
        seconds: dict[str, list[float]] = {}
        for photo_count in photo_counts:
            with tempfile.TemporaryDirectory() as directory:
                search_by_name = prepare_searches(Path(directory), photo_count, photo_template, annotation_template)
                for name in names:
                    start_seconds = time.process_time()
                    assert search_by_name[name]() == photo_count
                    seconds.setdefault(name, []).append(time.process_time() - start_seconds)
        for name, (small_seconds, large_seconds) in seconds.items():
            ratio = large_seconds / small_seconds
            print(f"| {layout} | `{name}` | {small_seconds:.2f} | {large_seconds:.2f} | {ratio:.1f} |", flush=True)
    print()


def main() -> None:
    # The commands run first, since a child's peak memory starts from its parent's.
    parts = {"photos": time_photo_commands, "finding": time_searches}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--photos", type=int, default=1000)
    parser.add_argument("--files", type=int, default=2000, help="the number of files in the smaller study")
    parser.add_argument("--cut-into", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("-o", "--output", type=Path, default=Path("benchmark-output"))
    arguments = parser.parse_intermixed_args()
    if arguments.cut_into:
        return write_photos(arguments.data, arguments.cut_into, arguments.photos)
    for part in arguments.parts:
        parts[part](arguments)


if __name__ == "__main__":
    main()
