"""A pool of simulator actors that runs any function over a list of tasks, and outlives the loss of actors and nodes."""

import os
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from time import monotonic
from typing import Any, Self

import pyarrow as pa
import ray
from filelock import FileLock
from ray import cloudpickle
from ray.exceptions import ObjectLostError, OutOfMemoryError, RayActorError

from bidray import cluster, console, ray_internals
from bidray_envs.errors import BidrayError
from bidray_envs.threads import Spread

MAX_ATTEMPTS = 4
PATIENCE_SECONDS = 20
START_SECONDS = 8  # about what starting Ray and its actors takes
_LOSSES = (RayActorError, ObjectLostError, OutOfMemoryError)
_LOAD = -1  # in place of a task's index: the call that hands an actor its function


def _compile_in_turn(lock_file: str) -> None:
    """Extend numba's compiler lock over the node, so that one actor compiles and the others load its cache."""
    from numba.core import event

    lock = FileLock(lock_file)

    class Turn(event.Listener):
        def on_start(self, _: event.Event) -> None:
            lock.acquire(poll_interval=0.01)

        def on_end(self, _: event.Event) -> None:
            lock.release()

    event.register("numba:compiler_lock", Turn())


class Simulator:
    """One single-threaded actor. Calls return (result, error), so that errors meant for the user stay themselves."""

    def __init__(self) -> None:
        pa.set_cpu_count(1)
        _compile_in_turn(os.path.join(ray_internals.get_session_directory(), "bidray-compile.lock"))

    def load(self, pickled: bytes) -> tuple[None, Exception | None]:
        self.function, error = _attempt(cloudpickle.loads, pickled)
        return None, error

    def run(self, task: Any) -> tuple[Any, Exception | None]:
        return _attempt(self.function, task)


def _attempt(function: Callable[[Any], Any], argument: Any) -> tuple[Any, Exception | None]:
    try:
        return function(argument), None
    except (BidrayError, OSError) as error:
        return None, error


def check_workers(workers: int | None) -> None:
    if workers is not None and workers < 1:
        raise BidrayError(f"--workers must be at least 1, got {workers}")


class Pool:
    """Actors that stay up from one `spread` to the next, until the `with` block ends. Default: one per CPU."""

    def __init__(self, workers: int | None = None) -> None:
        check_workers(workers)
        self._workers = workers
        self._actors: list[Any] = []
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        self._stack.enter_context(cluster.connect())
        self._stack.callback(self._end_actors)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _end_actors(self) -> None:
        while self._actors:
            ray.kill(self._actors.pop())

    def grow(self, tasks: int) -> None:
        """Start the actors that so many tasks can keep busy, or fail if the cluster can never hold them."""
        # In a Tune trial the actors borrow the trial's own CPUs, which sit idle meanwhile and are all it can get.
        group = ray.util.get_current_placement_group()
        cpus = sum(bundle.get("CPU", 0) for bundle in (group.bundle_specs if group else cluster.nodes().values()))
        count = min(self._workers or max(int(cpus), 1), tasks)
        if count > len(self._actors) and not group:
            cluster.require([{"CPU": 1}] * count, f"simulating on {count} workers (--workers)")
        while len(self._actors) < count:
            self._start()

    def _start(self) -> Any:
        in_trial = ray.util.get_current_placement_group() is not None
        options: dict[str, Any] = {"num_cpus": 0} if in_trial else {"num_cpus": 1, "scheduling_strategy": "SPREAD"}
        self._actors.append(ray.remote(**options)(Simulator).remote())
        return self._actors[-1]

    def spread[Task, Result](
        self, function: Callable[[Task], Result], tasks: Iterable[Task]
    ) -> Iterator[tuple[Task, Result]]:
        """Yield (task, function(task)) as each finishes. A task whose actor is lost is run again."""
        work = list(tasks)
        self.grow(len(work))
        try:
            for index, result in self._run(ray.put(cloudpickle.dumps(function)), work):
                yield work[index], result
        except BaseException:
            self._end_actors()  # they may still hold tasks of this call
            raise

    def _run(self, function: ray.ObjectRef, work: list[Any]) -> Iterator[tuple[int, Any]]:
        waiting, left = deque(range(len(work))), len(work)
        calls = {actor: deque([(actor.load.remote(function), _LOAD)]) for actor in self._actors}
        losses: Counter[int] = Counter()
        complain_at = monotonic() + PATIENCE_SECONDS

        def feed() -> None:
            # A second call queued behind the first hides the round trip, until the last tasks are best left free.
            for depth, reserve in ((1, 0), (2, len(calls))):
                for actor, queue in calls.items():
                    if len(queue) < depth and len(waiting) > reserve and not (queue and queue[0][1] == _LOAD):
                        index = waiting.popleft()
                        queue.append((actor.run.remote(work[index]), index))

        while left:
            feed()
            oldest = {queue[0][0]: actor for actor, queue in calls.items() if queue}
            ready, _ = ray.wait(list(oldest), timeout=1)
            if not ready:
                if monotonic() > complain_at and all(queue and queue[0][1] == _LOAD for queue in calls.values()):
                    complain_at = float("inf")
                    console.note("waiting for the cluster to start a simulator actor; its CPUs may be busy")
                continue
            actor = oldest[ready[0]]
            index = calls[actor][0][1]
            try:
                result, error = ray.get(ready[0])
            except _LOSSES as loss:
                losses[index] += 1
                if losses[index] >= MAX_ATTEMPTS * (len(calls) if index == _LOAD else 1):
                    cause = str(loss).strip().splitlines()[0]
                    raise BidrayError(
                        f"simulator actors died {losses[index]} times on the same work ({cause}); if memory ran out,"
                        " use fewer --workers"
                    ) from None
                console.note("a simulator actor was lost; another takes over its work")
                waiting.extendleft(index for _, index in reversed(calls.pop(actor)) if index != _LOAD)
                self._actors.remove(actor)
                ray.kill(actor)
                actor = self._start()
                calls[actor] = deque([(actor.load.remote(function), _LOAD)])
                continue
            if error is not None:
                raise error
            calls[actor].popleft()
            if index != _LOAD:
                left -= 1
                feed()  # before the caller takes its time over the result
                yield index, result


def spread[Task, Result](
    function: Callable[[Task], Result], tasks: Iterable[Task], *, workers: int | None = None
) -> Iterator[tuple[Task, Result]]:
    """`Pool.spread` on a pool of its own. Keep a `Pool` instead when there are several rounds of work."""
    with Pool(workers) as pool:
        yield from pool.spread(function, tasks)


def here[Task, Result](function: Callable[[Task], Result], tasks: Iterable[Task]) -> Iterator[tuple[Task, Result]]:
    """A `Spread` over this process alone."""
    return ((task, function(task)) for task in tasks)


@contextmanager
def spreading(tasks: int, seconds: float, workers: int | None, address: str | None) -> Iterator[Spread]:
    """Actors for so many tasks, of about `seconds` in all; or `here`, if that ends before Ray would have started."""
    check_workers(workers)
    asked = workers or address is not None or ray.is_initialized() or cluster.JOB_MARK in os.environ
    if seconds < START_SECONDS and not asked:
        yield here
        return
    with cluster.connect(address), Pool(workers) as pool:
        pool.grow(tasks)
        yield pool.spread
