"""Where chunks run: on this machine, or on a Dask cluster. Workers only read; this process writes every result."""

import io
import logging
import math
import pickle
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from itertools import batched
from typing import Any

from histozoo.utils.errors import Cancelled, HistozooError, UsageError
from histozoo.utils.parallel import ordered_map
from histozoo.utils.processes import map_with_processes
from histozoo.utils.progress import Monitor
from histozoo.utils.threads import count_available_cores

MAX_CONCURRENT_SLIDES = 8
PROCESS_BATCH_SECONDS = 1  # of consecutive chunks, which share the decoding of stored tiles
CHUNKS_PER_TASK = 8
MIN_BLOB_BYTES = 100_000
CONNECT_TIMEOUT_SECONDS = 10
POLL_INTERVAL_SECONDS = 1

logger = logging.getLogger(__name__)


class LocalBackend:
    """Each worker decodes, cuts and classifies its own chunks, so that these steps overlap."""

    def __init__(self, workers: int | None) -> None:
        self._requested_workers = workers
        self.workers = workers
        """The threads that one slide may use."""

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item], allows_processes: bool = False
    ) -> Generator[Result]:
        if allows_processes:
            return map_with_processes(function, items, self.workers, PROCESS_BATCH_SECONDS)
        return ordered_map(function, items, self.workers)

    def allocate_workers(self, are_small: bool) -> int:
        """Return how many slides to run concurrently. Small ones spend much of their time on outputs, in one thread."""
        slide_count = (
            min(count_available_cores() + 1, MAX_CONCURRENT_SLIDES)
            if are_small and self._requested_workers is None
            else 1
        )
        self.workers = self._requested_workers if slide_count == 1 else math.ceil(count_available_cores() / slide_count)
        return slide_count

    def close(self) -> None:
        pass


class ClusterBackend:
    """Runs chunks with Dask, whose own executor would submit a whole slide and could not be cancelled while waiting."""

    workers = 1
    """The threads that one task may use."""

    def __init__(self, address: str, monitor: Monitor) -> None:
        try:
            import distributed
        except ImportError:
            raise UsageError("--scheduler needs Dask. In a histozoo checkout: pip install '.[dask]'") from None
        try:
            self._client: Any = distributed.Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise HistozooError(f"No Dask scheduler answers at {address} ({error}). Check the address.") from None
        self._monitor = monitor
        self._blob_futures: dict[bytes, Any] = {}
        self._blob_lock = threading.Lock()
        if not self._client.nthreads():
            logger.warning("The cluster at %s has no workers yet. The run waits for them.", address)

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item], allows_processes: bool = False
    ) -> Generator[Result]:
        """Yield the results in order, with only a few pending tasks for each of the cluster's threads."""
        pending: deque[Any] = deque()
        try:
            for batch_index, batch in enumerate(batched(items, CHUNKS_PER_TASK, strict=False)):
                # A cluster may grow during a slide, so its size is queried periodically.
                if batch_index % 16 == 0:
                    max_pending = 4 * max(sum(self._client.nthreads().values()), 4)
                pending.append(self._submit(function, batch))
                while len(pending) > max_pending:
                    yield from self._wait_for_result(pending.popleft())
            while pending:
                yield from self._wait_for_result(pending.popleft())
        except Exception as error:
            if isinstance(error, CancelledError) or self._client.status != "running":
                raise Cancelled("The connection to the Dask scheduler is lost. Run the same command again.") from None
            raise

    def allocate_workers(self, are_small: bool) -> int:
        return MAX_CONCURRENT_SLIDES

    def close(self) -> None:
        self._client.close()

    def _submit(self, function: Callable[[Any], Any], batch: Sequence[Any]) -> Any:
        payload = io.BytesIO()
        pickler = _Pickler(payload)
        pickler.dump((function, batch))
        return self._client.submit(_Task(payload.getvalue()), *map(self._upload_blob, pickler.blobs), pure=False)

    def _upload_blob(self, blob: bytes) -> Any:
        """Return the future of `blob`, which is sent once. Unlike scattered data, it survives the loss of a worker."""
        import dask

        with self._blob_lock:
            if blob not in self._blob_futures:
                with dask.config.set({"distributed.admin.large-graph-warning-threshold": sys.maxsize}):
                    self._blob_futures[blob] = self._client.submit(bytes, blob, pure=False)
            return self._blob_futures[blob]

    def _wait_for_result(self, future: Any) -> list[Any]:
        while not future.done():
            self._monitor.check("waiting for the cluster")
            try:
                # distributed.wait would use the default client, on whose event loop ours then cannot wait.
                future.exception(timeout=POLL_INTERVAL_SECONDS)
            except TimeoutError:
                continue
        return future.result()


class _Pickler(pickle.Pickler):
    """Leaves out large `bytes`, such as a graph, which would otherwise be sent with every task."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.blobs: list[bytes] = []

    def persistent_id(self, value: object) -> int | None:
        if type(value) is not bytes or len(value) < MIN_BLOB_BYTES:
            return None
        self.blobs.append(value)
        return len(self.blobs) - 1


class _Unpickler(pickle.Unpickler):
    def __init__(self, payload: bytes, blobs: Sequence[bytes]) -> None:
        super().__init__(io.BytesIO(payload))
        self._blobs = blobs

    def persistent_load(self, index: int) -> bytes:
        return self._blobs[index]


@dataclass(frozen=True)
class _Task:
    """A task that is already pickled, since the scheduler would otherwise unpickle it too, and open the slide."""

    payload: bytes

    def __call__(self, *blobs: bytes) -> list[Any]:
        function, batch = _Unpickler(self.payload, blobs).load()
        return [function(item) for item in batch]
