"""`view`: open napari."""

import os
import sys
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path

from histozoo.annotations.matching import image_of_mask
from histozoo.slides.formats.registry import IMAGE_EXTENSIONS
from histozoo.utils.errors import HistozooError
from histozoo.utils.files import StrPath

PLUGIN_NAME = "napari-histozoo"


def view(path: StrPath | None = None) -> None:
    """Open napari on a study, a slide or a result, and wait until it is closed.

    Parameters
    ----------
    path : path
        A directory of images or one image, which opens as a study, the results directory of one slide, or a
        directory of counting frames. By default the Study panel asks for one.

    Examples
    --------
    >>> histozoo.view("nowhere")  # doctest: +IGNORE_EXCEPTION_DETAIL
    Traceback (most recent call last):
    HistozooError: nowhere does not exist. Check the path.
    """
    if path is not None and not Path(path).exists():
        raise HistozooError(f"{path} does not exist. Check the path.")
    if not entry_points(group="napari.manifest", name=PLUGIN_NAME):
        raise HistozooError("The napari plugin is not installed. Run `make install`, as the manual's napari page says.")
    if sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM"} & os.environ.keys():
        raise HistozooError("napari needs a display, and this terminal has none. Run it on a desktop, or with ssh -X.")
    napari = import_module("napari")
    try:
        viewer = napari.Viewer()
    except ImportError:
        raise HistozooError(
            "napari needs Qt to draw its window, and Qt is not installed. Run: pip install 'napari[pyqt6]'"
        ) from None
    if path is None:
        viewer.window.add_plugin_dock_widget(PLUGIN_NAME, "Study")
    else:
        try:
            import_module("napari_histozoo.readers").open_path(viewer, Path(path).absolute())
        except HistozooError:
            viewer.close()
            raise
        if Path(path).name.lower().endswith(IMAGE_EXTENSIONS) and not image_of_mask(path):
            viewer.window.add_plugin_dock_widget(PLUGIN_NAME, "Study")[1].open_layer()
        elif viewer.layers and not viewer.window.dock_widgets:
            viewer.window.add_plugin_dock_widget(PLUGIN_NAME, "Run a model")
    napari.run()
