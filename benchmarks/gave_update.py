"""Time one gradient update of a sequence model, without Ray, at any size and on any device.

    python benchmarks/gave_update.py DATASET --device cuda
    python benchmarks/gave_update.py DATASET layers=3 width=64 heads=1 inner=512 batch_size=64 --updates 5

An update includes drawing its batch and copying it to the device. Compiling and graph capture fall in the warm-up.
"""

import argparse
import time
from statistics import median

import torch

from bidray_algos.model import Source
from bidray_algos.registry import find_algorithm
from bidray_algos.update import Updater, build_model
from bidray_envs.settings import parse_overrides


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("settings", nargs="*", metavar="key=value")
    parser.add_argument("--algorithm", default="gave-paper")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--updates", type=int, help="in each round; default: 100 on a GPU, 1 on a CPU")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_intermixed_args()

    model_type = find_algorithm(options.algorithm)
    settings = model_type.settings_type.parse(parse_overrides(options.settings))
    data = model_type.open_data(settings, Source(options.dataset))
    model = build_model(model_type, settings, model_type.describe(data), seed=0)
    updater = Updater(model, seed=0, device=options.device, threads=options.threads)
    on_gpu = updater.device.type == "cuda"
    count = options.updates or (100 if on_gpu else 1)

    updater.run(data, 1)
    wall, cpu = [], []
    for _ in range(options.rounds):
        wall_before, cpu_before = time.perf_counter(), time.process_time()
        updater.run(data, count)  # it returns the losses, so the device has finished
        wall.append((time.perf_counter() - wall_before) / count * 1e3)
        cpu.append((time.process_time() - cpu_before) / count * 1e3)

    device = torch.cuda.get_device_name(updater.device) if on_gpu else f"{options.threads} CPU thread(s)"
    weights = sum(parameter.numel() for parameter in model.parameters())
    print(f"{options.algorithm}, {weights:,} weights, batch {settings.batch_size}, on {device}")
    for name, times in (("wall", wall), ("CPU", cpu)):
        print(f"{name:4} ms an update: median {median(times):.1f} ({min(times):.1f} to {max(times):.1f})")


if __name__ == "__main__":
    main()
