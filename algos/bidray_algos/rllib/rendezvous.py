"""Learners on one machine meet through a file, because torch's TCP store listens on every interface."""

import os
import socket
from tempfile import TemporaryDirectory
from typing import Any

import ray
import torch
from ray.train.torch.config import TorchConfig, _TorchBackend

LOOPBACK_INDEX = 1


def _join(backend: str, file: str, rank: int, size: int) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = socket.if_indextoname(LOOPBACK_INDEX)
    torch.distributed.init_process_group(
        backend, store=torch.distributed.FileStore(file, size), rank=rank, world_size=size
    )


class _LoopbackBackend(_TorchBackend):
    share_cuda_visible_devices = False  # as in RLlib's own backend

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        ray_directory = ray.get_runtime_context().get_temp_dir()  # embedded Ray's is removed even after SIGKILL
        self._folder = TemporaryDirectory(prefix="bidray-learners-", dir=ray_directory, ignore_cleanup_errors=True)
        backend = "nccl" if worker_group.get_resources_per_worker().get("GPU") else "gloo"
        file, size = f"{self._folder.name}/store", len(worker_group)
        ray.get([worker_group.execute_single_async(rank, _join, backend, file, rank, size) for rank in range(size)])

    def on_shutdown(self, worker_group: Any, backend_config: Any) -> None:
        try:
            super().on_shutdown(worker_group, backend_config)
        finally:
            self._folder.cleanup()


class LoopbackConfig(TorchConfig):
    @property
    def backend_cls(self) -> type[_TorchBackend]:
        return _LoopbackBackend
