"""Parallel map on local threads or a Dask cluster, with bounded memory and cancellation."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext
from typing import TypeVar

from .errors import ServiceError
from .progress import Progress

Item = TypeVar("Item")
Result = TypeVar("Result")

THREAD_COUNT = min(os.cpu_count() or 1, 4)
"""Four dense cells at once still fit in 1 GB."""


@contextmanager
def open_executor(scheduler: str | None) -> Iterator[tuple[Executor | None, int]]:
    """Yield an executor (None for local threads) and the number of tasks that saturates it."""
    if not scheduler:
        yield None, THREAD_COUNT + 1
        return
    from distributed import Client

    try:
        client = Client(scheduler, timeout=5, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ServiceError(
            f"No Dask scheduler answers at {scheduler} ({error}). Start one with `dask scheduler`, "
            "or leave SCHEDULER empty to work on this machine."
        ) from error
    with client:
        threads = sum(client.nthreads().values())
        if not threads:
            raise ServiceError(f"{scheduler} has no workers. Start some with `dask worker`.")
        yield client.get_executor(pure=False), 2 * threads + 1


def map_parallel(
    task: Callable[[Item], Result],
    items: Iterable[Item],
    progress: Progress,
    executor: Executor | None = None,
    max_pending: int = THREAD_COUNT + 2,
) -> Iterator[Result]:
    """Yield `task(item)` for `items` in order, with at most `max_pending` tasks unfinished."""
    pending: deque[Future[Result]] = deque()

    def drain(limit: int) -> Iterator[Result]:
        while True:
            progress.check_cancelled()
            unfinished = [future for future in pending if not future.done()]
            while pending and pending[0].done():
                yield pending.popleft().result()
            if len(unfinished) <= limit:
                return
            wait(unfinished, 0.1, FIRST_COMPLETED)

    with nullcontext(executor) if executor else ThreadPoolExecutor(THREAD_COUNT, "earthpv") as pool:
        try:
            for item in items:
                pending.append(pool.submit(task, item))
                yield from drain(max_pending - 1)
            yield from drain(0)
        finally:
            for future in pending:
                future.cancel()
