"""Time every feature through every interface, beside the yardstick and the peers.

    python benchmarks/run.py FOLDER [PART...] [--sizes small usual large] [--doors cli python job] [--d3rlpy PYTHON]

It prints Markdown tables and keeps them in FOLDER/results.json. FOLDER needs 10 GB, and the machine must be idle.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from statistics import median
from unittest.mock import patch

import doors
import rates
from measure import Meter, yardstick
from rates import Row

from bidray_envs.market import load_market

SIZES = {"small": 10, "usual": 100, "large": 1_000}  # days
SHAPES = [{}, {"advertisers": 7}, {"advertisers": 200}, {"ticks": 24}, {"ticks": 96}, {"slots": 1}, {"slots": 5}]
SHAPE_DAYS, BENCHMARK_DAYS, PAPER_DAYS = 30, 500, 10_000
PARTS = ["core", "peers", "start", "shapes", "doors", "gymnasium", "paper"]


class Suite:
    """Each part yields the rows of one table."""

    def __init__(self, folder: Path, given: argparse.Namespace) -> None:
        self.folder, self.given, self.unit = folder, given, yardstick()

    def scratch(self, name: str) -> Path:
        """An empty folder, whose commands start with an empty cache."""
        shutil.rmtree(folder := self.folder / "scratch", ignore_errors=True)
        (folder / name).mkdir(parents=True)
        shutil.rmtree(os.environ["BIDRAY_CACHE"], ignore_errors=True)
        return folder / name

    @cached_property
    def sparse(self) -> str:
        """The benchmark data."""
        doors.shell("simulate", f"--days={BENCHMARK_DAYS}", f"--out={self.folder / 'sparse'}", "--resume")
        return str(self.folder / "sparse")

    def core(self) -> Iterator[Row]:
        """Each algorithm at its default size, on one core."""
        return rates.algorithms(self.sparse)

    def peers(self) -> Iterator[Row]:
        """IQL with equal nets and batch."""
        interpreters = {"bidray": sys.executable, "rllib": sys.executable, "d3rlpy": self.given.d3rlpy}
        ours, script = None, Path(__file__).with_name("peers.py")
        for name, interpreter in interpreters.items():
            if interpreter:
                command = [interpreter, script, name, self.sparse, self.folder / "rows.npz"]
                figures = json.loads(subprocess.run(command, capture_output=True, check=True).stdout.splitlines()[-1])
                ours = ours or figures
                timing = {"CPU ms an update": 1e3 * figures["cpu"], "updates a second": 1 / figures["wall"]}
                yield {"trainer": name, **timing, "bidray's lead": figures["wall"] / ours["wall"]}

    def start(self) -> Iterator[Row]:
        """Commands that should answer at once, on the benchmark data: the first call, and the median of five more."""
        run = str(self.scratch("start") / "run")
        doors.shell("train", "iql", "--data", self.sparse, "--out", run, "updates=10")
        for name, words in {
            "--help": ["--help"],
            "inspect DATASET": ["inspect", self.sparse],
            "inspect RUN": ["inspect", run],
            "inspect POLICY": ["inspect", f"{run}/policy"],
            "evaluate pid": ["evaluate", "pid", "--data", self.sparse],
        }.items():
            seconds = []
            for _ in range(6):
                started = time.perf_counter()
                doors.shell(*words)
                seconds.append(time.perf_counter() - started)
            yield {"command": name, "first s": seconds[0], "later s": median(seconds[1:])}

    def shapes(self) -> Iterator[Row]:
        """Other markets: a day and the environments on one core, and the wall seconds of commands on 30 days."""
        for name, shape in [("sparse", {}), *((doors.MARKET, shape) for shape in SHAPES)]:
            market, folder = load_market(name, shape), self.scratch("shape")
            row: Row = {"market": " ".join([name, *(f"{key}={value}" for key, value in shape.items())])}
            for title, curves in (("day", False), ("with curves", True)):
                seconds = rates.market_day(market, curves, SHAPE_DAYS)
                row |= {f"{title} ms": 1e3 * seconds, f"{title}, yardsticks": seconds / self.unit}
            for case in doors.cases(folder, SHAPE_DAYS, shape | {"base": name}):
                if case.name in ("simulate", "train gave", "evaluate"):
                    with Meter() as meter:
                        doors.shell(*doors.words(case))
                    row[f"{case.name} s"] = meter.figures["wall s"]
                    row["MB"] = max(row.pop("MB", 0), meter.figures["MB"])
            row["Replay-v0 x 256"] = rates.steps_a_second("Replay", 256, data=str(folder / "data"))
            yield row | {"Market-v0": rates.steps_a_second("Market", 1, market=market)}

    def doors(self) -> Iterator[Row]:
        """Every command through every door."""
        for name in self.given.doors:
            with doors.DOORS[name](self.folder / "empty") as run:
                for size in self.given.sizes:
                    for case in doors.cases(self.scratch(size), SIZES[size], {}):
                        with Meter() as meter:
                            run(case)
                        yield {"door": name, "size": size, "feature": case.name, **meter.figures}

    def gymnasium(self) -> Iterator[Row]:
        """Steps per CPU-second of the vector environments."""
        doors.shell(*doors.words(doors.cases(folder := self.scratch("gymnasium"), SIZES["usual"], {})[0]))
        for name, counts, arguments in (
            ("Replay", (1, 256, 2_560), {"data": str(folder / "data")}),
            ("Market", (1, 8, 80), {"market": doors.MARKET}),
        ):
            for count in counts:
                steps = rates.steps_a_second(name, count, **arguments)
                yield {"environment": f"{name}-v0", "campaigns": count, "steps a second": steps}

    def paper(self) -> Iterator[Row]:
        """The GAVE paper's scale: 10,000 days without curves. A run of one update, whole, bounds the wait for it."""
        folder = self.scratch("paper")
        data, train = str(folder / "data"), ["train", "gave", "--data", str(folder / "data")]
        for name, words in {
            "simulate": ["simulate", f"--days={PAPER_DAYS}", "--no-curves", "--out", data],
            "inspect": ["inspect", data],
            "train one update, the first time": [*train, "--out", str(folder / "first"), "updates=1"],
            "train one update, again": [*train, "--out", str(folder / "again"), "updates=1"],
            "train, judged on the benchmark data": [*train, "--out", str(folder / "run"), "--eval-data", self.sparse],
        }.items():
            with Meter() as meter:
                doors.shell(*words)
            yield {"command": name, **meter.figures}


def cell(value: object) -> str:
    return format(value, ",.0f" if value >= 100 else ".3g") if isinstance(value, float) else str(value)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", default=PARTS, metavar="PART", help=f"of {', '.join(PARTS)}; default all")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--doors", nargs="+", choices=doors.DOORS, default=list(doors.DOORS))
    parser.add_argument("--d3rlpy", metavar="PYTHON", help="an interpreter that has d3rlpy and psutil")
    given = parser.parse_args()
    if unknown := set(given.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    folder = given.folder.resolve() / "bidray-benchmark"
    (folder / "empty").mkdir(parents=True, exist_ok=True)
    with patch.dict(os.environ, BIDRAY_CACHE=str(folder / "cache")):
        suite = Suite(folder, given)
        results: dict[str, object] = {"yardstick": suite.unit}
        print(f"The yardstick is {suite.unit:.3f} s.")
        for part in given.parts:
            print(f"\n{getattr(suite, part).__doc__}\n")
            rows = results[part] = []
            for row in getattr(suite, part)():
                for line in [*([] if rows else [row, ["---"] * len(row)]), row.values()]:
                    print("|", " | ".join(map(cell, line)), "|", flush=True)
                rows.append(row)
                (given.folder / "results.json").write_text(json.dumps(results, indent=1))
    shutil.rmtree(folder / "scratch", ignore_errors=True)


if __name__ == "__main__":
    main()
