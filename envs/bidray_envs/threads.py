"""Work ahead on threads, for tasks that spend their time in Arrow, NumPy or torch."""

from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pyarrow as pa

# Runs a function over tasks and yields (task, result), in any order.
Spread = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[tuple[Any, Any]]]


def map_ahead[Task, Result](
    function: Callable[[Task], Result], tasks: Iterable[Task], max_threads: int, per_thread: int = 1
) -> Generator[Result]:
    """`map` on as many threads as Arrow may use, with at most `per_thread` tasks or results a thread in memory."""
    thread_count = min(pa.cpu_count(), max_threads)
    buffer_size = per_thread * thread_count - 1  # the executor submits one more task before it yields a result
    if not buffer_size:
        yield from map(function, tasks)
        return
    with ThreadPoolExecutor(thread_count) as pool:
        yield from pool.map(function, tasks, buffersize=buffer_size)
