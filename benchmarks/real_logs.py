"""The main job from the shell: import, train on a week, sweep, evaluate on the later days, report and export.

    python benchmarks/real_logs.py [DATA_DIRECTORY] [--out DIRECTORY] [--algorithms gave iql] [--seeds 3] [--no-sweep]

DATA_DIRECTORY holds ipinyou/ (with make_logs.py) and auctionnet/ten_days/; a data set that is absent is skipped.
Repeat the command to resume. Progress goes to stderr, and Markdown tables to stdout.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from bidray.results import Row, paired

PROJECT_DIRECTORY = Path(__file__).resolve().parents[1]
BUDGETS = 0.1, 0.3, 1, 3, 10
BASELINES = "pid", "online-lp"
DAY_RANGES = {"steady": (1, 10), "clocked": (1, 10), "ten_days": (4, 13), "sparse": (0, 36)}  # first and last day
TRAIN_DAY_COUNT = 6  # followed by one validation day
PARALLEL_COMMANDS = 2
SAMPLE_SECONDS = 0.25
IPINYOU_NOTE = "iPinYou's predictions and prices are real; the budgets and the logging bidder are synthetic."
DESCRIPTIONS = {
    "steady": f"{IPINYOU_NOTE} The clock is synthetic and even.",
    "clocked": f"{IPINYOU_NOTE} Rows are resampled onto the real clock.",
    "ten_days": "Written by AuctionNet's simulator and agents.",
    "sparse": "bidray's simulated `sparse` market.",
}


@dataclass(frozen=True)
class Step:
    """One command. `directory` is its data set's, and keeps its log and result under `steps/`."""

    directory: Path
    title: str  # steps that differ only in their seed share one
    command: list[str]
    output: Path | None = None

    @property
    def record_file(self) -> Path:
        name = self.output.relative_to(self.directory).as_posix() if self.output else self.title
        return self.directory / "steps" / f"{to_file_name(name)}.json"

    def read_record(self) -> dict[str, Any]:
        return json.loads(self.record_file.read_text())

    def run(self) -> None:
        """Does nothing if the same command has finished before."""
        if self.record_file.exists() and self.read_record()["command"] == self.command:
            return
        if self.output and "--resume" not in self.command:  # these commands reject an existing output
            shutil.rmtree(self.output, ignore_errors=True)
            self.output.unlink(missing_ok=True)
        self.record_file.parent.mkdir(parents=True, exist_ok=True)
        stdout_file, log_file = self.record_file.with_suffix(".stdout"), self.record_file.with_suffix(".log")
        with stdout_file.open("w") as stdout, log_file.open("w") as log:
            process = subprocess.Popen([sys.executable, *self.command], stdout=stdout, stderr=log)
            cpu_seconds = wait_for_cpu_seconds(process)
        if process.returncode:
            last_line = log_file.read_text().strip().rpartition("\n")[2]
            sys.exit(f"{self.title} exited with status {process.returncode}: {last_line} (see {log_file})")
        result = json.loads(stdout_file.read_text()) if "--json" in self.command else None
        stdout_file.write_text(json.dumps({"command": self.command, "cpu_seconds": cpu_seconds, "result": result}))
        stdout_file.replace(self.record_file)
        print(f"{self.directory.name}: {self.record_file.stem}, {cpu_seconds:.0f} CPU s", file=sys.stderr)


def wait_for_cpu_seconds(process: subprocess.Popen[bytes]) -> float:
    """Of `process` and its descendants. Ray's workers are missing from the exit's `rusage`, so they are sampled too."""
    root, sampled_seconds = psutil.Process(process.pid), {}
    while True:
        pid, status, usage = os.wait4(process.pid, os.WNOHANG)
        if pid:
            process.returncode = os.waitstatus_to_exitcode(status)
            return max(usage.ru_utime + usage.ru_stime, sum(sampled_seconds.values()))
        for member in (root, *root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                sampled_seconds[member] = sum(member.cpu_times()[:2])
        time.sleep(SAMPLE_SECONDS)


def to_file_name(text: str) -> str:
    return re.sub(r"[^\w=-]+", "-", text)


def find_sweep(algorithm: str) -> str | None:
    """The built-in sweep of `algorithm`, if it has one."""
    name = {"gave": "gave-value-loss"}.get(algorithm, algorithm)
    return name if (PROJECT_DIRECTORY / "tune_configs" / f"{name}.yaml").is_file() else None


class Experiment:
    """The steps of one data set. Each `plan_` method returns steps that may run at the same time."""

    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self.name, self.options = name, options
        self.directory = options.out / (f"sparse-{options.sparse_seed}" if name == "sparse" else name)
        self.dataset = self.directory / "dataset"
        self.source: Path | None = None if name == "sparse" else options.data / "ipinyou" / "make_logs.py"
        if name == "ten_days":
            self.dataset = self.source = options.data / "auctionnet" / "ten_days"
        first_day, self.last_day = DAY_RANGES[name]
        validation_day = first_day + TRAIN_DAY_COUNT
        self.week = [f"train_days={first_day}-{validation_day - 1}", f"validation_days={validation_day}"]
        self.test_days = f"{validation_day + 1}-{self.last_day}"
        self.runs: dict[str, list[Path]] = {}  # by the name of the results row
        self.sweeps: dict[str, Path] = {}  # by algorithm
        self.steps: list[Step] = []

    def add_step(self, title: str, *arguments: object, output: Path | None = None) -> Step:
        command = ["-m", "bidray", *arguments, *(["--out", output] if output else []), "--json"]
        self.steps.append(Step(self.directory, title, list(map(str, command)), output))
        return self.steps[-1]

    def plan_logs(self) -> Iterator[Step]:
        if self.name in ("steady", "clocked"):
            logs = self.directory / "logs"
            yield Step(self.directory, "make logs", [str(self.source), self.name, str(logs)], logs)

    def plan_dataset(self) -> Iterator[Step]:
        if self.name == "sparse":
            flags = "--market=sparse", f"--days={self.last_day + 1}", f"--seed={self.options.sparse_seed}", "--resume"
            yield self.add_step("simulate", "simulate", *flags, output=self.dataset)
        elif self.name != "ten_days":
            yield self.add_step("import", "import", self.directory / "logs", output=self.dataset)

    def plan_sweeps(self) -> Iterator[Step]:
        """Without retraining, which would be scored on the dataset's own test split and not on `test_days`."""
        trial_flags = [f"--trials={self.options.trials}"] if self.options.trials else []
        for algorithm in self.options.algorithms:
            name, *settings = shlex.split(algorithm)
            if self.options.sweep and (sweep := find_sweep(name)):
                output = self.sweeps[algorithm] = self.directory / "sweeps" / to_file_name(algorithm)
                arguments = *self.list_training_arguments(settings), *trial_flags, "--retrain=0", "--concurrency=1"
                yield self.add_step(f"sweep {algorithm}", "sweep", sweep, *arguments, output=output)

    def plan_training(self) -> Iterator[Step]:
        for algorithm in self.options.algorithms:
            name, *settings = shlex.split(algorithm)
            variants: dict[str, list[object]] = {algorithm: []}
            if algorithm in self.sweeps:
                variants[f"{algorithm}, swept"] = ["--config", self.sweeps[algorithm] / "best.yaml"]
            for row_name, flags in variants.items():
                parent = self.directory / "runs" / to_file_name(row_name)
                self.runs[row_name] = [parent / f"seed-{seed}" for seed in range(self.options.seeds)]
                for seed, run in enumerate(self.runs[row_name]):
                    arguments = *self.list_training_arguments(settings), *flags, f"--seed={seed}"
                    yield self.add_step(f"train {row_name}", "train", name, *arguments, output=run)

    def list_training_arguments(self, settings: Sequence[str]) -> list[str]:
        values = dict(setting.split("=", 1) for setting in (*self.week, *self.options.settings, *settings))
        return [f"--data={self.dataset}", *(f"{key}={value}" for key, value in values.items()), "--resume"]

    def list_runs(self) -> list[Path]:
        return [run for runs in self.runs.values() for run in runs]

    def plan_evaluation(self) -> Iterator[Step]:
        flags = f"--data={self.dataset}", f"--days={self.test_days}", f"--budget={','.join(map(str, BUDGETS))}"
        self.evaluation = self.add_step("evaluate", "evaluate", *self.list_runs(), *BASELINES, *flags)
        yield self.evaluation

    def plan_outputs(self) -> Iterator[Step]:
        paths = *self.list_runs(), *self.sweeps.values(), *BASELINES
        yield self.add_step("report", "report", *paths, f"--data={self.dataset}", output=self.directory / "report.html")
        for algorithm in self.options.algorithms:
            file = self.directory / f"{to_file_name(algorithm)}.onnx"
            yield self.add_step(f"export {algorithm}", "export", self.runs[algorithm][0], "--format=onnx", output=file)

    def print_scores(self) -> None:
        evaluation = self.evaluation.read_record()["result"]
        row_names = {str(run): name for name, runs in self.runs.items() for run in runs}
        results: dict[str, list[Row]] = defaultdict(list)  # in the order of `BUDGETS`
        for row in evaluation["results"]:
            results[row_names.get(row["runs"][0], row["policy"])].append(row)
        table = [
            [name, *(format_estimate(row["share_of_optimum"], row["interval"]) for row in rows)]
            for name, rows in results.items()
        ]
        for name in self.runs:
            for baseline in BASELINES:
                leads = map(paired, results[name], results[baseline], strict=True)
                cells = [format_estimate(lead["difference"], lead["interval"], "+.3f") for lead in leads]
                table.append([f"{name} minus {baseline}", *cells])
        print(f"### {self.directory.name}\n\n{DESCRIPTIONS[self.name]} Trained with `{' '.join(self.week)}`.")
        print(f"Share of the optimum on days {self.test_days}, with 95% intervals. Seeds: {self.options.seeds}.\n")
        print_table(["Policy", *(f"Budget x {budget}" for budget in BUDGETS)], table)
        print(*(f"note: {note}" for note in evaluation["notes"]), sep="\n", file=sys.stderr)


def format_estimate(value: float, interval: Sequence[float] | None, style: str = ".3f") -> str:
    return f"{value:{style}}" + (f" ({interval[0]:{style}} to {interval[1]:{style}})" if interval else "")


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(cells)} |")
    print(flush=True)


def print_cpu_seconds(experiments: Sequence[Experiment]) -> None:
    samples: dict[str, list[list[float]]] = defaultdict(lambda: [[] for _ in experiments])  # by title, then data set
    for index, experiment in enumerate(experiments):
        for step in experiment.steps:
            samples[step.title][index].append(step.read_record()["cpu_seconds"])
    print("### CPU seconds\n\nFor one command, with its subprocesses; the mean over seeds for `train`.\n")
    rows = [
        [title, *(f"{sum(seconds) / len(seconds):.1f}" if seconds else "" for seconds in columns)]
        for title, columns in samples.items()
    ]
    print_table(["Command", *(experiment.directory.name for experiment in experiments)], rows)


def run_steps(plans: Iterable[Iterable[Step]]) -> None:
    with ThreadPoolExecutor(PARALLEL_COMMANDS) as executor:
        list(executor.map(Step.run, [step for plan in plans for step in plan]))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("data", nargs="?", type=Path, default=PROJECT_DIRECTORY.parent / "shared" / "data", metavar="DATA_DIRECTORY")
    add("--out", type=Path, default=Path("out/real-logs"), help="the output directory (default: %(default)s)")
    add("--algorithms", nargs="+", default=["gave", "iql"], help='each alone or with settings: "gave grounded=false"')
    add("--seeds", type=int, default=3, help="runs of each algorithm (default: %(default)s)")
    add("--datasets", nargs="+", choices=DAY_RANGES, default=list(DAY_RANGES))
    add("--sparse-seed", type=int, default=0, help="the seed of the simulated market (default: %(default)s)")
    add("--sweep", action=argparse.BooleanOptionalAction, default=True, help="also train with each sweep's winner")
    add("--trials", type=int, help="trials of each sweep (default: the sweep's own)")
    add("--settings", nargs="+", default=[], metavar="KEY=VALUE", help="for all runs and trials, as in updates=50")
    options = parser.parse_args()
    if options.seeds < 1 or not all("=" in setting for setting in options.settings):
        parser.error("--seeds must be at least 1, and --settings takes KEY=VALUE")
    options.data, options.out = options.data.resolve(), options.out.resolve()
    return options


def main() -> None:
    options, experiments = parse_options(), []
    for name in dict.fromkeys(options.datasets):
        experiment = Experiment(name, options)
        if experiment.source and not experiment.source.exists():
            print(f"skipping {name}: {experiment.source} is absent", file=sys.stderr)
        else:
            experiments.append(experiment)
    if not experiments:
        return
    stages = Experiment.plan_logs, Experiment.plan_dataset, Experiment.plan_sweeps, Experiment.plan_training
    for plan in (*stages, Experiment.plan_evaluation):
        run_steps(map(plan, experiments))
    for experiment in experiments:
        experiment.print_scores()
    run_steps(map(Experiment.plan_outputs, experiments))
    print_cpu_seconds(experiments)


if __name__ == "__main__":
    main()
