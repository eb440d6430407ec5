"""Build the screenshots of docs/napari.md by running its example studies. Without a display, run it with `xvfb-run`.

python scripts/build_napari_screenshots.py [CELL_DEMO_DIRECTORY]
"""

import shutil
import sys
import tempfile
from pathlib import Path

import histozoo
import numpy as np
from histozoo.cohorts.validation.population import compute_corner_points
from histozoo.cohorts.validation.record import Sampling
from PIL import Image

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from helpers.napari_driver import RIGHT_BUTTON, StudyDriver, process_events, wait_until

FIGURE_DIRECTORY = Path(__file__).absolute().parents[1] / "docs/pictures"
CLASS_NAMES = ("healthy", "dying")


def save_screenshot(window: StudyDriver, name: str) -> None:
    window.wait_until_idle()
    process_events(1500)  # lets the thumbnails and contours load
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "window.png")
        window.save_screenshot(path)
        Image.open(path).convert("RGB").save(FIGURE_DIRECTORY / f"napari-{name}.jpg", quality=85)


def read_cell_coordinates(result_directory: Path, class_name: str) -> np.ndarray:
    """Return the coordinates of the cells that the demo's model assigned to `class_name`."""
    predictions = histozoo.read_result(result_directory)[1]
    return predictions.places[predictions.labels == predictions.class_names.index(class_name)]


def configure_study(window: StudyDriver, demo_directory: Path) -> None:
    window.study.sheet.load(demo_directory / "animals.csv")
    window.panel.settings_tab.method_selector.setCurrentText("gd-glcm")  # this method needs no download
    window.panel.settings_tab.line_edits["diameter"].setText("12um")
    window.panel.settings_tab.method_selector.activated.emit(0)


def annotate_and_train(window: StudyDriver, demo_directory: Path) -> None:
    window.select_tab(1)
    for class_name in CLASS_NAMES:
        window.add_class(class_name)
    for image in window.study.images[3:6]:
        window.panel.show_image(image)
        window.wait_for_image(image)
        result_directory = demo_directory / "counts" / window.panel.image.stem
        for class_name in CLASS_NAMES:
            window.select_class(class_name)
            for coordinates in read_cell_coordinates(result_directory, class_name)[::4][:12]:
                window.click_image(coordinates)
    window.click_button(window.annotation_tab.train_button)
    window.wait_until_idle(include_scoring=True)


def correct_debris(window: StudyDriver) -> None:
    """In the next image, reject the debris nearest to the centre as a cell, and confirm a region around it."""
    window.step_image()
    window.wait_until_idle()
    is_debris = np.asarray(window.panel.canvas.image_layer.data[0])[..., 0] < 30  # only the debris is black
    debris_points = np.argwhere(is_debris)[:, ::-1]
    nearest_point = debris_points[abs(debris_points - (512, 384)).sum(axis=1).argmin()]
    x, y = debris_points[abs(debris_points - nearest_point).max(axis=1) < 20].mean(axis=0)
    window.panel.canvas.set_view((x, y), 2.4)
    window.click_image((x, y), RIGHT_BUTTON)
    window.wait_until_idle()
    window.click_button(window.annotation_tab.tools["Confirm a region"])
    window.drag_mouse((x - 120, y - 120), (x, y), (x + 72, y + 72))
    window.click_button(window.annotation_tab.tools["Click"])


def run_study(window: StudyDriver, measure: str) -> None:
    window.panel.canvas.fit_view()
    window.select_tab(2)
    window.select_item(window.results_tab.form.measure_selector, measure)
    window.run_study()


def count_frame(window: StudyDriver) -> None:
    """Mark the cells of the first frame where the model found them."""
    tab = window.panel.validation_tab
    window.select_tab(3)
    window.click_button(tab.sample_button)
    wait_until(lambda: tab.is_counting)
    frame = Sampling.read(window.study.frames_directory / "sampling.json", "sample-frames").frames[0]
    cells = frame.detection_array
    for x, y, _, _, label in cells[frame.contains(compute_corner_points(cells, (768, 1024)))]:
        window.press_key(str(int(label) + 1))
        window.click_image(frame.to_image(np.array([x, y])))


def build_cell_screenshots(demo_directory: Path, temporary_directory: Path) -> None:
    window = StudyDriver(shutil.copytree(demo_directory / "sections", temporary_directory / "sections"))
    configure_study(window, demo_directory)
    save_screenshot(window, "images")
    annotate_and_train(window, demo_directory)
    save_screenshot(window, "trained")
    correct_debris(window)
    save_screenshot(window, "correcting")
    run_study(window, "dying, % of cells")
    save_screenshot(window, "results")
    count_frame(window)
    save_screenshot(window, "validate")
    window.viewer.close()


def build_threshold_screenshots(temporary_directory: Path) -> None:
    demo_directory = histozoo.demo(temporary_directory / "ihc-demo", ihc=True).parents[2]
    window = StudyDriver(demo_directory / "ki67")
    window.select_tab(1)
    for job_title, name in (("Score IHC", "ihc"), ("Measure a stain", "stain")):
        window.select_job(job_title)
        save_screenshot(window, name)
    window.viewer.close()


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        if sys.argv[1:]:
            demo_directory = Path(*sys.argv[1:])
        else:
            demo_directory = histozoo.demo(Path(temporary_directory, "demo"), cells=True).parents[1]
        build_cell_screenshots(demo_directory, Path(temporary_directory))
        build_threshold_screenshots(Path(temporary_directory))


if __name__ == "__main__":
    main()
