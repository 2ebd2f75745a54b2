"""Clocks for the benchmarks. `Meter` reads the whole machine's CPU time, so keep the machine otherwise idle."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

import numpy as np
import psutil

SAMPLE_SECONDS = 0.1


def cpu_seconds(work: Callable[[], object]) -> float:
    """In this process."""
    started = time.process_time()
    work()
    return time.process_time() - started


def yardstick() -> float:
    """The CPU time that NumPy takes to draw 24 million float32 normals: as many as a market day has bids."""
    rng = np.random.default_rng(0)

    def draw() -> None:
        for _ in range(48):
            rng.standard_normal(500_000, dtype=np.float32)

    return min(cpu_seconds(draw) for _ in range(3))


def _others_cpu() -> float:
    times = psutil.cpu_times()
    return times.user + times.nice + times.system - time.process_time()


class Meter:
    """`figures` of a block that other processes work in: their CPU, wall time, and the peak private memory of one."""

    def __enter__(self) -> Self:
        self._peak, self._done = 0, threading.Event()
        self._watcher = threading.Thread(target=self._watch)
        self._cpu, self._wall = _others_cpu(), time.perf_counter()
        self._watcher.start()
        return self

    def __exit__(self, *_: Any) -> None:
        self.figures = {"wall s": time.perf_counter() - self._wall, "CPU s": max(_others_cpu() - self._cpu, 0.0)}
        self._done.set()
        self._watcher.join()
        self.figures["MB"] = self._peak / 1e6

    def _watch(self) -> None:
        while True:
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    memory = process.memory_info()
                    self._peak = max(self._peak, memory.rss - memory.shared)  # mapped files count as shared
            if self._done.wait(SAMPLE_SECONDS):
                return
