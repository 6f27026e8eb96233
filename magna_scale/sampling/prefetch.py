"""Preparing results ahead in threads."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


def prefetch(
    make: Callable[[K], T],
    keys: Sequence[K],
    threads: int,
    upcoming: Iterable[K] = (),
    started: dict[K, Future[T]] | None = None,
) -> Iterator[T]:
    """``map(make, keys)``, with ``threads`` results under way while the caller holds one.

    Near the end the threads go on to ``upcoming``. That work stays in ``started``, for the next call to take up.
    """
    if threads == 0:
        yield from map(make, keys)
        return
    order = [*keys, *islice(upcoming, threads)]
    started = {} if started is None else started
    for unwanted in started.keys() - order[: threads + 1]:
        started.pop(unwanted).cancel()
    pool = ThreadPoolExecutor(threads, "magna-scale-sampler")
    try:
        for index, key in enumerate(keys):
            for ahead in order[index : index + threads + 1]:
                if ahead not in started:
                    started[ahead] = pool.submit(make, ahead)
            yield started.pop(key).result()
    finally:
        pool.shutdown(wait=False)
