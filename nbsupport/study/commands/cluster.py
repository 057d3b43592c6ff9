"""Running tasks on a Dask cluster, so that a task that kills its worker fails no other task."""

import logging
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import dask
from dask.system import CPU_COUNT
from distributed import Client, Future, KilledWorker, LocalCluster
from distributed.system import MEMORY_LIMIT

from nbsupport.errors import InputError

T = TypeVar("T")
WORKER_MEMORY_BYTES = 3 * 2**30
POLL_INTERVAL_SECONDS = 0.1
WORKER_TIMEOUT_SECONDS = 60


class WorkerDiedError(RuntimeError):
    """The worker of a task died before the task's result arrived."""

    def __init__(self) -> None:
        super().__init__(
            "its worker process died during this run. Memory may be short: try fewer --workers."
        )


def compute_worker_count(thread_count: int) -> int:
    """Return how many workers of `thread_count` threads this machine's cores and memory allow."""
    return max(1, min(CPU_COUNT // thread_count, MEMORY_LIMIT // WORKER_MEMORY_BYTES))


@contextmanager
def connect_client(scheduler: str | None, worker_count: int) -> Iterator[Client]:
    """Connect to the address `scheduler`, or else to a new local cluster of `worker_count`."""
    if scheduler is not None:
        try:
            client = Client(scheduler, timeout=15)
        except (OSError, ValueError) as error:
            raise InputError(
                f"Cannot connect to --scheduler {scheduler}. It must be the address of a "
                f"running Dask scheduler, as tcp://HOST:PORT or tls://HOST:PORT. {error}"
            ) from error
        with client:
            yield client
        return
    # Dask's default makes glibc release every large tensor's memory, which doubles a run's time.
    allocator_variables = {"MALLOC_TRIM_THRESHOLD_": 2**30, "MALLOC_MMAP_THRESHOLD_": 2**25}
    with (
        dask.config.set({"distributed.nanny.pre-spawn-environ": allocator_variables}),
        LocalCluster(
            n_workers=worker_count,
            threads_per_worker=1,
            memory_limit=0,
            host="127.0.0.1",
            dashboard_address=None,
            security=True,  # a Dask port runs whatever it is sent, so TLS keeps other users out
            silence_logs=logging.CRITICAL,  # the caller reports failures
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def _fetch_outcome(future: Future) -> Any:
    """Return the result or the exception of `future`, which is done or has lost its worker."""
    if future.status == "error":
        error = future.exception()
        return WorkerDiedError() if isinstance(error, KilledWorker) else error
    try:
        return future.result(WORKER_TIMEOUT_SECONDS) if future.done() else WorkerDiedError()
    except TimeoutError:  # the worker died while it held the result
        return WorkerDiedError()


def run_tasks(
    client: Client, tasks: Sequence[Callable[[], T]]
) -> Iterator[tuple[int, T | BaseException]]:
    """Yield the index and the result or exception of each of `tasks`, in order of completion.

    Dask counts a worker's death against every task that is queued on it. So each task is pinned to
    an idle worker, and none is queued. A task whose worker dies is retried once, after all others.
    """
    queue = deque(range(len(tasks)))
    retried_indices: set[int] = set()
    running: dict[str, tuple[int, Future]] = {}  # by the worker's address
    last_worker_time, has_reported_wait = time.monotonic(), False
    while queue or running:
        keys_by_worker = client.processing()
        for worker, (index, future) in list(running.items()):
            if worker in keys_by_worker and not future.done():
                continue
            del running[worker]
            outcome = _fetch_outcome(future)
            future.cancel()  # or Dask would compute it again if its worker died
            if isinstance(outcome, WorkerDiedError) and index not in retried_indices:
                retried_indices.add(index)
                queue.append(index)
            else:
                yield index, outcome
        for worker, keys in keys_by_worker.items():
            if queue and not keys and worker not in running:
                index = queue.popleft()
                running[worker] = index, client.submit(tasks[index], workers=worker, pure=False)

        if keys_by_worker:
            last_worker_time, has_reported_wait = time.monotonic(), False
        elif time.monotonic() - last_worker_time > WORKER_TIMEOUT_SECONDS:
            if retried_indices.issuperset(queue):  # these tasks may have killed the last workers
                yield from ((index, WorkerDiedError()) for index in queue)
                return
            if not has_reported_wait:  # a job scheduler may take hours to start one
                print("The cluster has no worker. Waiting for one.", file=sys.stderr, flush=True)
                has_reported_wait = True
        time.sleep(POLL_INTERVAL_SECONDS)
