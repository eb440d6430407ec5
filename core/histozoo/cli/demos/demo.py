"""`demo` and `sample_slide`."""

from pathlib import Path
from types import ModuleType

import numpy as np
from skimage.data import immunohistochemistry

from histozoo.cli.demos import ihc, lesions, neurons, tiles
from histozoo.options.commands import DemoOptions
from histozoo.options.declaration import with_options
from histozoo.slides.writing import make_region_reader, write_slide
from histozoo.utils.errors import HistozooError, UsageError
from histozoo.utils.files import StrPath, get_cache_directory, is_histozoo_file, write_atomically
from histozoo.utils.provenance import compute_core_digest
from histozoo.zoo.registry import Registry

NOTICE_FILE_NAME = "README.txt"
NOTICE_SIGNATURE = "Written by `histozoo demo`"


@with_options(DemoOptions)
def demo(output: StrPath = "demo-output", *, options: DemoOptions) -> Path:
    """Train a model on a sample image, and run it. This shows the workflow, and is not a measure of accuracy.

    Parameters
    ----------
    output : path
        The directory for the demo's data, model and results.

    Returns
    -------
    path
        The image that shows the result.

    Examples
    --------
    >>> histozoo.demo("demo").name
    'overview.png'
    """
    if options.cells + options.slides + options.ihc > 1:
        raise UsageError("Give only one of --cells, --slides and --ihc.")
    output_directory = Path(output)
    if options.cells:
        workflow: ModuleType = neurons
    elif options.slides:
        workflow = lesions
    elif options.ihc:
        workflow = ihc
    else:
        workflow = tiles
    if workflow.METHOD:  # this fails before anything is written if the method's plugin is missing
        Registry().configure_method(workflow.METHOD)
    existing_names = [name for name in (*workflow.FILES, NOTICE_FILE_NAME) if (output_directory / name).exists()]
    if existing_names and not is_histozoo_file(output_directory / NOTICE_FILE_NAME, NOTICE_SIGNATURE):
        raise HistozooError(
            f"{output_directory} already contains {existing_names[0]}, which the demo did not write. Choose another "
            "directory."
        )
    output_directory.mkdir(parents=True, exist_ok=True)
    notice = f"{NOTICE_SIGNATURE}, which replaces its files each time. They show the workflow, not accuracy.\n"
    (output_directory / NOTICE_FILE_NAME).write_text(
        f"{notice}{tiles.DATA_SOURCE_NOTE}\n{neurons.DATA_SOURCE_NOTE}\n", encoding="utf-8"
    )
    image_path: Path = workflow.run_demo(output_directory, options.monitor)
    return image_path


def sample_slide(*, cells: bool = False) -> Path:
    """Return the path of a small sample slide.

    Parameters
    ----------
    cells : bool
        Return a simulated NeuN section instead of the demo's real IHC image.

    Returns
    -------
    path
        A TIFF file in histozoo's cache.

    Examples
    --------
    >>> histozoo.sample_slide().name
    'colon glands.tif'
    """
    file_name = "simulated neurons.tif" if cells else "colon glands.tif"
    path = get_cache_directory("samples") / compute_core_digest() / file_name
    if not path.exists():
        pixels = neurons.simulate_section(np.random.default_rng(0), 0.4)[0] if cells else immunohistochemistry()
        mpp = neurons.MPP if cells else tiles.MPP
        with write_atomically(path) as temporary_path:
            write_slide(temporary_path, pixels.shape[:2], make_region_reader(pixels), mpp)
    return path
