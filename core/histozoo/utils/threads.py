"""How many cores a command may use, and the thread pools of BLAS, OpenMP and torch.

By default these pools busy-wait for work. On a loaded machine, a waiting thread then takes the core from the thread
that it waits for, and training becomes ten times slower.
"""

import math
import os
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

# Each library reads these once, when it is loaded. OpenBLAS spins for 2**4 cycles.
PASSIVE_WAIT_VARIABLES = {"OMP_WAIT_POLICY": "PASSIVE", "KMP_BLOCKTIME": "0", "OPENBLAS_THREAD_TIMEOUT": "4"}

_max_workers: ContextVar[int | None] = ContextVar("max_workers", default=None)


def count_available_cores() -> int:
    """Return the limit of `limit_threads`, or else the number of cores that the affinity and the CPU quota allow."""
    core_count = os.process_cpu_count() or 1
    return _max_workers.get() or min(core_count, read_cpu_quota() or core_count)


@cache
def read_cpu_quota(root: Path = Path("/")) -> int | None:
    """Return the smallest CPU quota of this process's cgroups and their ancestors, in whole cores, or None."""
    quotas = []
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            file_names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]  # version 1 or 2
            group = Path(name.lstrip("/"))
            # In a container, the mounted root is often the process's own group.
            for ancestor in (group, *group.parents):
                directory = root / "sys/fs/cgroup" / controllers / ancestor
                with suppress(OSError, ValueError):  # "max" is no limit
                    quota, period = " ".join((directory / name).read_text() for name in file_names).split()
                    quotas.append(math.ceil(int(quota) / int(period)))
    return min((quota for quota in quotas if quota > 0), default=None)


def set_thread_pool_defaults() -> None:
    """Configure the libraries that are not loaded yet, unless the user has set their environment variables."""
    for name, value in PASSIVE_WAIT_VARIABLES.items():
        os.environ.setdefault(name, value)
    if count_available_cores() < (os.process_cpu_count() or 1):  # OpenMP ignores a CPU quota
        os.environ.setdefault("OMP_NUM_THREADS", str(count_available_cores()))


@contextmanager
def limit_threads(workers: int | None = None) -> Iterator[None]:
    """Limit `ordered_map`, OpenMP and torch to `workers` threads that sleep while they wait, and BLAS to one thread.

    Every command runs within this context. It reaches only libraries that are loaded, so enter it again after
    importing torch.

    Parameters
    ----------
    workers : int
        The number of threads. By default, that of the enclosing command, or one for each available core.

    Returns
    -------
    context manager
        The limit applies within its block.

    Examples
    --------
    >>> with histozoo.limit_threads(1):
    ...     sums = list(histozoo.ordered_map(sum, [[1, 2], [3, 4]]))
    """
    from threadpoolctl import ThreadpoolController

    with _max_workers.set(workers or _max_workers.get()), ExitStack() as stack:
        thread_count = count_available_cores()
        torch = sys.modules.get("torch")
        torch_thread_count = torch.get_num_threads() if torch else 0
        for pool in ThreadpoolController().lib_controllers:
            stack.callback(pool.set_num_threads, pool.num_threads)
            pool.set_num_threads(min(pool.num_threads, thread_count) if pool.user_api == "openmp" else 1)
            if pool.user_api == "openmp" and thread_count > 1:
                stack.enter_context(_suppress_spinning(pool.dynlib))
        if torch:
            stack.callback(torch.set_num_threads, torch_thread_count)
            torch.set_num_threads(min(torch_thread_count, thread_count))
        yield


@contextmanager
def _suppress_spinning(openmp: Any) -> Iterator[None]:
    """Make the runtime `openmp` wait passively, even if it was loaded before `set_thread_pool_defaults`."""
    if hasattr(openmp, "kmp_set_blocktime"):  # Intel's and LLVM's runtimes
        openmp.kmp_set_blocktime(0)
    if hasattr(openmp, "kmp_set_blocktime") or not hasattr(openmp, "GOMP_parallel"):
        yield
        return
    # GNU's runtime has no such function. It does stop spinning while it has more threads than there are CPUs (see
    # GOMP_SPINCOUNT in its manual), so a team of that size is kept asleep.
    is_started = threading.Event()
    should_stop = threading.Event()

    def hold_team() -> None:
        openmp.GOMP_parallel(openmp.omp_get_thread_num, None, (os.process_cpu_count() or 1) + 1, 0)
        is_started.set()
        should_stop.wait()

    threading.Thread(target=hold_team, daemon=True).start()
    try:
        is_started.wait()
        yield
    finally:
        should_stop.set()


def create_thread_pool(workers: int) -> ThreadPoolExecutor:
    """Return a pool of `workers` threads that inherit the limit of `limit_threads`."""
    return ThreadPoolExecutor(workers, initializer=_max_workers.set, initargs=(_max_workers.get(),))
