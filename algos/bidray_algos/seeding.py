"""Seeded use of torch's global random generator, which all threads of a process share."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

_GENERATOR_LOCK = threading.RLock()


@contextmanager
def acquire_generator(seed: int | None = None, devices: Sequence[torch.device] = ()) -> Iterator[None]:
    """Lock the global generators of the CPU and of `devices` for this thread, and restore their state afterwards.

    `seed` seeds the CPU's generator.
    """
    with _GENERATOR_LOCK, torch.random.fork_rng(devices=devices):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
        yield
