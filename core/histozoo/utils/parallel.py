"""Thread-based parallelism, which suffices because decoding, resampling and ONNX Runtime all release the GIL."""

from collections.abc import Callable, Generator, Iterable
from contextlib import AbstractContextManager

from histozoo.utils.threads import count_available_cores, create_thread_pool


def single_threaded_maths() -> AbstractContextManager[object]:
    """Limit BLAS and OpenMP libraries to the calling thread. Their busy-waiting pools slow a fit tenfold under load.

    Returns
    -------
    context manager
        The limit applies within its block.

    Examples
    --------
    >>> with histozoo.single_threaded_maths():
    ...     sums = list(histozoo.ordered_map(sum, [[1, 2], [3, 4]]))
    """
    from threadpoolctl import threadpool_limits

    return threadpool_limits(1)


def ordered_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], workers: int | None = None
) -> Generator[Result]:
    """Apply `function` to `items` in threads, only a few items ahead of the consumer, so that memory stays bounded.

    Parameters
    ----------
    function : callable
        The function to call with each item.
    items : iterable
        The inputs, which are consumed lazily.
    workers : int
        The number of threads. By default, one for each core.

    Returns
    -------
    generator
        The results, in the order of the items.

    Examples
    --------
    >>> list(histozoo.ordered_map(abs, [-1, 2, -3]))
    [1, 2, 3]
    """
    workers = workers or count_available_cores()
    if workers == 1:
        yield from map(function, items)
        return
    with create_thread_pool(workers) as pool:
        yield from pool.map(function, items, buffersize=2 * workers + 1)


def count_workers_per_task(task_count: int, workers: int | None = None) -> int:
    """Return the number of threads for each of `task_count` concurrent tasks that share `workers` threads."""
    return max((workers or count_available_cores()) // max(task_count, 1), 1)
