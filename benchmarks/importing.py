"""Time `import` on full-size files against pyarrow's bare parse.

    python benchmarks/importing.py FOLDER [parse] [day] [ten-days] [trajectories]

FOLDER needs 5 GB; what is written there is removed again. The files are synthetic, but of the official files' size and
spelling. Each measurement runs in a process of its own, and includes its start.
"""

import io
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from bidray_envs.storage import Location

ADVERTISERS, TICKS, IMPRESSIONS_A_TICK, TRAJECTORY_DAYS = 48, 48, 10_417, 3_000
CASES = ["parse", "day", "ten-days", "trajectories"]


def text(columns: dict) -> bytes:
    cells = (np.asarray(column, float).ravel().tolist() for column in np.broadcast_arrays(*columns.values()))
    return "".join(",".join(map(repr, row)) + "\n" for row in zip(*cells, strict=True)).encode()


def write_day(path: Path) -> None:
    """One tick of auctions, written 48 times under each tick's number."""
    random, seat = np.random.default_rng(0), np.arange(ADVERTISERS)
    value = random.normal(5e-4, 2.5e-4, (IMPRESSIONS_A_TICK, ADVERTISERS)).clip(0)
    bid = value * random.uniform(50, 110, ADVERTISERS)
    ranked, rank = -np.sort(-bid), (-bid).argsort().argsort()
    won = rank < 3
    shown = won & (random.random(won.shape) < 0.8)
    columns = {
        "deliveryPeriodIndex": 7,
        "advertiserNumber": seat,
        "advertiserCategoryIndex": seat // 8,
        "budget": 3000 + 50 * seat,
        "CPAConstraint": 60 + seat % 8 * 10,
        "timeStepIndex": -1,
        "remainingBudget": random.uniform(100, 3000, ADVERTISERS),
        "pvIndex": np.arange(IMPRESSIONS_A_TICK)[:, None],
        "pValue": value,
        "pValueSigma": value * random.uniform(0, 0.3, value.shape),
        "bid": bid,
        "xi": won,
        "adSlot": won * (rank + 1),
        "cost": won * np.take_along_axis(ranked, (rank + 1).clip(max=3), 1),
        "isExposed": shown,
        "conversionAction": shown & (random.random(won.shape) < value),
        "leastWinningCost": ranked[:, 3:4],
        "isEnd": 0,
    }
    pieces = text(columns).split(b",-1.0,")
    with path.open("wb") as file:
        file.write(",".join(columns).encode() + b"\n")
        for tick in range(TICKS):
            file.write((b",%d.0," % tick).join(pieces))


def write_trajectories(path: Path) -> None:
    """One day's 2,304 rows, written 3,000 times under each day's number."""
    random, lines = np.random.default_rng(0), []
    for seat in range(ADVERTISERS):
        left = np.sort(random.random(TICKS))[::-1].tolist()
        means = (random.random((TICKS, 11)) / 100).tolist()
        states = [(1 - t / TICKS, left[t], *means[t], 10417.0, 31251.0, 10417.0 * t) for t in range(TICKS)]
        for t, state in enumerate(states):
            outcome = f"{random.uniform(50, 110)},1.0,{random.random()},{int(t == TICKS - 1)}"
            following = f'"{states[t + 1]}"' if t < TICKS - 1 else ""
            lines.append(f',{seat}.0,0.0,3000.0,80.0,2999.9960545984601,48.0,{t}.0,"{state}",{outcome},{following}\n')
    pieces = [b"", *map(str.encode, lines)]
    with path.open("wb") as file:
        file.write(b"deliveryPeriodIndex,advertiserNumber,advertiserCategoryIndex,budget,CPAConstraint,realAllCost,")
        file.write(b"realAllConversion,timeStepIndex,state,action,reward,reward_continuous,done,next_state\n")
        for day in range(TRAJECTORY_DAYS):
            file.write((b"%d.0" % day).join(pieces))


@dataclass(frozen=True)
class OtherDay(Location):
    """The day's file read under another day's number, so that ten days need not take 38 GB of disk."""

    day: int = 0

    def open(self) -> pa.NativeFile:
        digit = ord(str(self.day))

        class Renumbered(io.FileIO):
            previous = 0

            def read(self, size: int = -1) -> bytes:
                block = np.frombuffer(bytearray([self.previous]) + super().read(size), np.uint8)
                block[np.flatnonzero(block[:-1] == ord("\n")) + 1] = digit
                self.previous = block[-1]
                return block[1:].tobytes()

        return pa.PythonFile(Renumbered(self.path), "r")


def work(case: str, file: str, out: str) -> int:
    if case == "parse":
        return sum(len(batch) for batch in csv.open_csv(file))
    from bidray import import_logs

    real = Location.of(file)
    days = [OtherDay(f"{file}#{day}", file, real.filesystem, day) for day in range(10)]
    return import_logs(days if case == "ten-days" else file, out)["rows"]


def measure(case: str, file: Path) -> None:
    start = time.perf_counter()
    command = [sys.executable, __file__, "--work", case, file, file.parent / case]
    figures = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split()
    rows, cpu, serial, peak = map(float, figures)
    wall = time.perf_counter() - start
    print(f"{case}: {rows:,.0f} rows, {cpu:.1f} s of CPU ({serial / cpu:.0%} on the main thread),", end=" ")
    print(f"{wall:.1f} s in all, {peak / 1024:.0f} MB", flush=True)


def main(folder: str, *cases: str) -> None:
    for write, names in ((write_day, CASES[:3]), (write_trajectories, CASES[3:])):
        if chosen := [case for case in names if case in (cases or CASES)]:
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                write(file := Path(scratch, "input.csv"))
                print(f"{file.stat().st_size / 1e9:.2f} GB of CSV", flush=True)
                for case in chosen:
                    measure(case, file)


if __name__ == "__main__":
    if sys.argv[1] == "--work":
        rows = work(*sys.argv[2:])
        # Not getrusage's peak, which a child inherits from its parent.
        print(
            rows,
            time.process_time(),
            time.thread_time(),
            Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0],
        )
    else:
        main(*sys.argv[1:])
