"""Prefetching on background threads."""

import itertools
import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def prefetch(
    function: Callable[[T], R], items: Iterable[T], workers: int = 1, ahead: int = 2
) -> Generator[R, None, None]:
    """Yield `function(item)` for each item, in order. A failure is raised in place of its result.

    The threads are daemons, unlike an executor's, so a read stuck on storage cannot hold up the exit.
    """
    tasks: queue.SimpleQueue[tuple[T, Future[R]] | None] = queue.SimpleQueue()

    def work() -> None:
        for item, future in iter(tasks.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(item))
                except BaseException as error:
                    future.set_exception(error)

    def submit(item: T) -> Future[R]:
        future = Future[R]()
        tasks.put((item, future))
        return future

    for _ in range(workers):
        threading.Thread(target=work, name="tfglow-data", daemon=True).start()
    try:
        yield from in_order(map(submit, items), max(ahead, workers))
    finally:
        for _ in range(workers):
            tasks.put(None)


def in_order(futures: Iterator[Future[R]], ahead: int) -> Iterator[R]:
    """Yield the results of lazily submitted work, with `ahead` more always under way."""
    waiting = deque(itertools.islice(futures, ahead))
    try:
        while waiting:
            waiting.extend(itertools.islice(futures, 1))
            yield waiting.popleft().result()
    finally:
        for future in waiting:
            future.cancel()
