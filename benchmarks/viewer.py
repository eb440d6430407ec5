"""The response times of the napari plugin. Without a display, run it with `xvfb-run`.

    python benchmarks/viewer.py $DATA [study] [pixels] [cells] [-o benchmark-output]

The study has six ki67 fields, three of them annotated, and uses the default method. The million cells are one field's
result, repeated over a slide of 100,000 x 100,000 px. The scribbles are drawn on CMU-1's small region, and each is
timed from the release of the mouse button. CPU time includes the window and its worker processes. A freeze is the CPU
time that the GUI thread spends between two iterations of its event loop.
"""

import argparse
import gzip
import json
import multiprocessing
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle, islice, pairwise, product
from pathlib import Path

import histozoo
import numpy as np
import psutil
from large_slides import SLIDE_SIZE_PX, TILE_SIZE_PX, write_repeating_slide
from napari_histozoo.readers import open_path
from PIL import Image
from qtpy.QtCore import QTimer

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from helpers.napari_driver import PLUGIN, StudyDriver, process_events, wait_until

MPP = 0.25
FIELD_COUNT = 6
ANNOTATED_FIELD_COUNT = 3
SCRIBBLE_SLIDE = "slides/cmu-1-small-region.svs"
SCRIBBLES = [
    ("epidermis", [(1200, 900), (1230, 1050), (1200, 1300), (1150, 1600)]),
    ("dermis", [(1020, 1200), (970, 1350), (940, 1500), (900, 1700)]),
    ("keratin", [(1480, 1030), (1400, 1200), (1380, 1450), (1300, 1700)]),
    ("dermis", [(1020, 1850), (1000, 2000), (980, 2200), (950, 2400)]),
    ("epidermis", [(1170, 1850), (1170, 2000), (1190, 2150), (1200, 2350)]),
    ("dermis", [(1580, 1950), (1520, 2100), (1480, 2250), (1400, 2400)]),
    ("epidermis", [(1720, 1420), (1620, 1540), (1520, 1660), (1420, 1850)]),
]


class TimedWindow(StudyDriver):
    def __init__(self) -> None:
        super().__init__(None)
        self._tick_times = list[float]()
        self._timer = QTimer()
        self._timer.timeout.connect(lambda: self._tick_times.append(time.thread_time()))
        self._timer.start(20)
        process_events(500)

    @contextmanager
    def time_step(self, label: str) -> Iterator[None]:
        """Time the block until the next frame is painted, and print a table row for `label`."""
        start_wall_seconds = time.perf_counter()
        start_cpu_seconds = get_cpu_seconds()
        self._tick_times = [time.thread_time()]
        yield
        process_events(1)
        self.canvas_widget.repaint()
        freeze_seconds = max(after - before for before, after in pairwise([*self._tick_times, time.thread_time()]))
        wall_seconds = time.perf_counter() - start_wall_seconds
        window_seconds, worker_seconds = get_cpu_seconds() - start_cpu_seconds
        cpu_text = f"{window_seconds + worker_seconds:.1f} | {worker_seconds:.1f}"
        print(f"| {label} | {wall_seconds:.1f} | {cpu_text} | {freeze_seconds:.2f} |", flush=True)


def get_cpu_seconds() -> np.ndarray:
    """Return the CPU time of the window's process, and that of its workers."""
    return np.array([time.process_time(), sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())])


def time_study(directory: Path) -> None:
    window = TimedWindow()
    with window.time_step("Open the study, and segment the first image"):
        window.open_study(directory)
    window.study.sheet.edit(window.study.images, mpp=MPP)
    window.select_tab(1)
    with window.time_step("Train for the first time, and classify the image"):
        train_model(window)
    image = window.study.images[ANNOTATED_FIELD_COUNT]
    window.panel.show_image(image)
    window.wait_for_image(image)
    with window.time_step("Show the next image"):
        window.step_image()
    with window.time_step("Then detect and classify its cells"):
        window.wait_until_idle()
    for _ in range(3):
        window.press_key("u")
        process_events(200)
        window.select_class("positive")
        with window.time_step("From a correction to the updated classes"):
            window.click_image(window.panel.canvas.view_centre)
            window.wait_until_idle()
    window.study.declare_fully_annotated()
    with window.time_step("Train, and fine-tune the detector on the annotated images"):
        train_model(window)
    window.select_tab(2)
    with window.time_step("Run the study"):
        window.click_button(window.results_tab.run_button)
        window.wait_until_idle()
    window.viewer.close()


def time_scribbles(slide: Path, directory: Path, screenshot_path: Path) -> None:
    directory.mkdir()
    shutil.copy(slide, directory)
    study = histozoo.Study(directory, "pixels")
    for name, _ in SCRIBBLES:
        study.add_class(name)
    window = TimedWindow()
    window.open_study(directory)
    window.select_tab(1)
    window.panel.canvas.set_view((1300, 1800), 0.35)
    for number, (name, vertices) in enumerate(SCRIBBLES, 1):
        window.select_class(name)
        window.start_drag(*vertices)
        with window.time_step(f"From scribble {number} to the updated view"):
            window.release_mouse(vertices[-1])
            window.wait_until_idle()
    screenshot_path.parent.mkdir(parents=True, exist_ok=True)
    window.save_screenshot(screenshot_path)
    window.viewer.close()


def train_model(window: StudyDriver) -> None:
    """Press the Train button and wait for the model, without the scoring that would follow in the background."""
    window.annotation_tab.scoring_job.start = lambda *_: None
    window.click_button(window.annotation_tab.train_button)
    window.wait_until_idle()


def write_million_cells(field_directory: Path, directory: Path) -> None:
    """Write a result of a million cells, by repeating one field's result at offsets of multiples of 1000 px.

    The field is smaller than 1000 px, so prefixing digits to a zero-padded coordinate adds the offset.
    """
    model = field_directory / "cells.onnx"
    histozoo.train(field_directory, model, method="gd-glcm", cells=True, mpp=MPP)
    (summary,) = histozoo.infer(model, field_directory / "0.jpg", directory, mpp=MPP, overwrite=True)
    result_directory = summary.folder
    slide = directory / "slide.tif"
    write_repeating_slide(
        slide, np.asarray(Image.open(field_directory / "0.jpg"))[:TILE_SIZE_PX, :TILE_SIZE_PX], SLIDE_SIZE_PX, MPP, 0.02
    )
    header, rows = (result_directory / "cells.csv").read_text().split("\n", 1)
    first_line, *lines, last_line = (
        gzip.decompress((result_directory / "objects.geojson.gz").read_bytes()).decode().splitlines()
    )
    offsets = list(islice(cycle(product(range(1, SLIDE_SIZE_PX // 1000), repeat=2)), -(-1_000_000 // len(lines))))

    def insert_placeholders(pattern: str, text: str) -> str:
        return re.sub(pattern, lambda match: f"<x>{float(match[1]):06.2f},<y>{float(match[2]):06.2f}", text)

    def repeat_at_offsets(text: str) -> Iterator[str]:
        return (text.replace("<x>", str(x)).replace("<y>", str(y)) for y, x in offsets)

    with (result_directory / "cells.csv").open("w") as file:
        file.write(f"{header}\n")
        file.writelines(repeat_at_offsets(insert_placeholders(r"(?m)^([\d.]+),([\d.]+)", rows)))
    objects = insert_placeholders(r"(?<=\[)([\d.]+),([\d.]+)", "".join(f",{line.strip(',')}\n" for line in lines))
    with gzip.open(result_directory / "objects.geojson.gz", "wt", compresslevel=1) as file:
        texts = repeat_at_offsets(objects)
        file.write(f"{first_line}\n{next(texts)[1:]}")  # the first feature has no leading comma
        file.writelines(texts)
        file.write(last_line)
    summary_json = json.loads((result_directory / "summary.json").read_text()) | {
        "slide": str(slide),
        "width": SLIDE_SIZE_PX,
        "height": SLIDE_SIZE_PX,
    }
    (result_directory / "summary.json").write_text(json.dumps(summary_json))
    result_directory.rename(directory / "million")


def time_million_cells(result_directory: Path) -> None:
    window = TimedWindow()
    camera = window.viewer.scene.camera
    with window.time_step("Open the slide of 100,000 px"):
        open_path(window.viewer, result_directory.parent / "slide.tif")
    with window.time_step("Open its result of a million cells"):
        layer = window.viewer.open(result_directory, plugin=PLUGIN)[-1]
        wait_until(lambda: len(layer.data[0].overlay.predictions.places))
    with window.time_step("Then read their contours, in the background"):
        wait_until(lambda: layer.data[0].overlay.predictions.outlines)
    with window.time_step("Zoom in on them"):
        camera.center = (0, 1400, 5300)
        camera.zoom = 1
    with window.time_step("Pan"):
        camera.center = 0, 1400, 6300
    window.viewer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=["study", "pixels", "cells"])
    parser.add_argument("-o", "--output", type=Path, default=Path("benchmark-output"))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ.setdefault("HISTOZOO_CACHE", temporary_directory)  # keeps training from reusing cached features
        field_directory = Path(temporary_directory, "ki67")
        field_directory.mkdir()
        for name in [
            *(f"{index}.jpg" for index in range(FIELD_COUNT)),
            *(f"{index}.geojson" for index in range(ANNOTATED_FIELD_COUNT)),
        ]:
            shutil.copyfile(arguments.data / "ki67" / name, field_directory / name)
        result_directory = arguments.output.absolute() / "viewer" / "million"
        if "cells" in arguments.parts and not result_directory.exists():
            # A child process keeps the training imports out of the window's process.
            child = multiprocessing.Process(target=write_million_cells, args=[field_directory, result_directory.parent])
            child.start()
            child.join()
        print("| Step | Wall, s | CPU, s | Of which in workers | Longest freeze, s |\n|---|---|---|---|---|")
        if "cells" in arguments.parts:
            time_million_cells(result_directory)
        if "study" in arguments.parts:
            time_study(field_directory)
        if "pixels" in arguments.parts:
            screenshot_path = result_directory.with_name("scribbles.png")
            time_scribbles(arguments.data / SCRIBBLE_SLIDE, Path(temporary_directory, "skin"), screenshot_path)


if __name__ == "__main__":
    main()
