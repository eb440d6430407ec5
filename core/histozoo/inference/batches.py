"""Processing many slides: finding their files, running several concurrently, and continuing after a failure."""

from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import as_completed
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from filelock import Timeout

from histozoo.annotations.formats.registry import MASK
from histozoo.annotations.regions import MASK_EXTENSIONS, REGION_EXTENSIONS
from histozoo.inference.executors import ClusterBackend, LocalBackend
from histozoo.inference.region_results import RegionResults, is_results_directory
from histozoo.options.commands import InferOptions
from histozoo.slides.formats.registry import FORMATS
from histozoo.tables.sidecars import SidecarIndex, exclude_sidecars
from histozoo.utils.errors import DISK_FULL_ERRNOS, Cancelled, HistozooError, report_full_disk
from histozoo.utils.threads import create_thread_pool

SMALL_SLIDE_COUNT_THRESHOLD = 8
SMALL_FILE_LIMIT_BYTES = 6_000_000


class SlideInputs(NamedTuple):
    paths: list[Path]
    sidecars: Mapping[str, Callable[[Path], Path]]
    """For each of `mask`, `roi` and `detections` that is given as files, a function from a slide to its file."""
    mpps: Mapping[Path, float]
    """The pixel sizes that the sample sheet states."""
    region_results: RegionResults | None = None
    """Set if `roi` is a results directory."""


def find_inputs(paths: list[Path], options: InferOptions) -> SlideInputs:
    """Return the slides in `paths`, without the masks that lie among them, and what the options give for each."""
    mask = options.mask if isinstance(options.mask, Path) else None
    sidecars: dict[str, Callable[[Path], Path]] = {}
    for sidecar_path in filter(None, [mask, options.detections]):
        paths = exclude_sidecars(paths, sidecar_path)
    if mask:
        sidecars["mask"] = SidecarIndex("--mask", mask, MASK_EXTENSIONS, paths).find_file
    region_results = None
    if options.roi and is_results_directory(options.roi, paths):
        region_results = RegionResults(options.roi)
    elif options.roi:
        sidecars["roi"] = SidecarIndex("--roi", options.roi, REGION_EXTENSIONS, paths, MASK.extensions).find_file
    if options.detections:
        sidecars["detections"] = SidecarIndex.from_detections(options.detections, paths).find_file
    mpps = options.samples.assign_all_images(paths).mpps if options.samples else {}
    return SlideInputs(paths, sidecars, mpps, region_results)


@contextmanager
def open_backend(output: Path, options: InferOptions) -> Iterator[LocalBackend | ClusterBackend]:
    """Yield the backend that runs the chunks. A full disk within the block becomes a clear error."""
    backend = ClusterBackend(options.scheduler, options.monitor) if options.scheduler else LocalBackend(options.workers)
    with report_full_disk(output), closing(backend):
        yield backend


def run_slides[Result](
    run: Callable[[Path, str, bool], Result], names: Mapping[Path, str], backend: LocalBackend | ClusterBackend
) -> Generator[tuple[Path, Result | str]]:
    """Yield each slide with its result or its error message. With a single slide, the error is raised.

    `run` takes a slide, its name, and whether to wait for another run that is working on it or else raise `Timeout`.
    Such slides come last, so that two runs share a cohort.
    """
    are_small = len(names) > SMALL_SLIDE_COUNT_THRESHOLD and all(map(_is_small, names))
    locked_paths = set[Path]()

    def try_slide(path: Path, should_wait: bool) -> tuple[Path, Result | str] | None:
        try:
            return path, run(path, names[path], should_wait)
        except Timeout:
            locked_paths.add(path)
            return None
        except Exception as error:  # a reader may raise anything on a damaged file
            if len(names) == 1 or isinstance(error, Cancelled) or getattr(error, "errno", None) in DISK_FULL_ERRNOS:
                raise
            return path, str(error) if isinstance(error, HistozooError) else f"{path}: {type(error).__name__}: {error}"

    for should_wait in (False, True):
        pending_paths = [path for path in names if path in locked_paths or not should_wait]
        concurrency = backend.allocate_workers(are_small and not should_wait)
        if concurrency == 1:
            yield from filter(None, (try_slide(path, should_wait) for path in pending_paths))
            continue
        with create_thread_pool(concurrency) as pool:
            try:
                futures = [pool.submit(try_slide, path, should_wait) for path in pending_paths]
                yield from filter(None, (future.result() for future in as_completed(futures)))
            except BaseException:
                pool.shutdown(wait=False, cancel_futures=True)
                backend.close()  # which ends the slides that wait for a cluster
                raise


def _is_small(path: Path) -> bool:
    is_one_file = any(row.is_single_file and path.suffix.lower() in row.extensions for row in FORMATS)
    return is_one_file and path.is_file() and path.stat().st_size < SMALL_FILE_LIMIT_BYTES
