"""Every command, as a user reaches it: from a shell, from Python, and as a job on a cluster."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir, contextmanager
from multiprocessing import get_context
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import bidray

MARKET = "dense"  # defaults and speed were tuned on sparse


class Case(NamedTuple):
    name: str
    command: str
    subject: str | list[str] | None  # what the command takes before its options
    options: dict[str, Any]
    settings: dict[str, Any]


def cases(folder: Path, days: int, shape: dict[str, int]) -> list[Case]:
    """Each may read what earlier ones wrote. All sizes grow with `days`."""

    def at(name: str) -> str:
        return str(folder / name)

    def case(name: str, command: str, subject: Any, settings: dict[str, Any] | None = None, **options: Any) -> Case:
        return Case(name, command, subject, options, settings or {})

    def train(algorithm: str, updates: int, data: str = "data") -> Case:
        settings = {"updates": updates, "validations": 2}
        return case(f"train {algorithm}", "train", algorithm, settings, data=at(data), out=at(algorithm))

    data, gave, brief = at("data"), at("gave"), {"updates": 100, "validations": 1}
    log_day = {"market": MARKET, "days": 1, "impressions": True}
    return [
        case("simulate", "simulate", None, shape, market=MARKET, days=days, out=data),
        case("inspect", "inspect", data),
        train("iql", 10 * days),
        train("gave", 2 * days),
        case("evaluate", "evaluate", [gave, "pid"], data=data),
        case("evaluate live", "evaluate", [gave], data=data, protocol="market", seats=2),
        case(
            *("sweep", "sweep", "gave-value-loss", brief),
            **{"data": data, "out": at("sweep"), "trials": max(days // 50, 1), "seeds": 1, "retrain": 0},
        ),
        case("leaderboard", "leaderboard", ["iql", "bc"], brief, data=data, out=at("board"), seeds=1, seats=1),
        case("report", "report", [gave, at("iql")], data=data, out=at("report.html")),
        case("export onnx", "export", gave, format="onnx", out=at("policy.onnx")),
        case("export minari", "export", data, format="minari", out=at("minari-v0")),
        case("export trajectories", "export", data, format="auctionnet", out=at("trajectories.csv")),
        case("import trajectories", "import", [at("trajectories.csv")], out=at("imported")),
        case("simulate a log", "simulate", None, {"volume": 200 * days}, **log_day, out=at("logged")),
        case("export the log", "export", at("logged"), format="auctionnet", out=at("log")),
        case("import the log", "import", [at("log")], out=at("imported-log")),
        case("pacing explore", "pacing explore", None, {"campaigns": 100 * days}, data=data, out=at("pacing")),
        train("pid-gains", 2 * days, "pacing"),
        case("pacing estimate", "pacing estimate", at("pid-gains"), data=at("pacing")),
        case("pacing ab", "pacing ab", at("pid-gains"), data=data, campaigns=2 * days),
        train("deep-gsp", days),
        case("mechanism evaluate", "mechanism evaluate", ["gsp", at("deep-gsp")], {"requests": 200}, data=data),
    ]


def words(case: Case) -> list[str]:
    subject = [case.subject] if isinstance(case.subject, str) else case.subject or []
    options = [f"--{name}" + ("" if value is True else f"={value}") for name, value in case.options.items()]
    return [*case.command.split(), *subject, *options, *(f"{key}={value}" for key, value in case.settings.items())]


def shell(*command: str) -> None:
    done = subprocess.run([sys.executable, "-m", "bidray", *command], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"bidray {' '.join(command)} failed:\n{done.stderr[-2000:]}")


def _function(case: Case) -> Callable[..., Any]:
    return attrgetter("import_logs" if case.command == "import" else case.command.replace(" ", "."))(bidray)


def _call(case: Case) -> None:
    from bidray import console

    subject = [] if case.subject is None else [case.subject]
    console.quietly(lambda: _function(case)(*subject, **case.options, **case.settings))


def _import_everything() -> None:
    for case in cases(Path(), 1, {}):
        _function(case)


@contextmanager
def cli(_: Path) -> Iterator[Callable[[Case], None]]:
    yield lambda case: shell(*words(case))


@contextmanager
def python(_: Path) -> Iterator[Callable[[Case], None]]:
    """One interpreter that has made its imports, as in a notebook."""
    with ProcessPoolExecutor(1, get_context("spawn")) as interpreter:
        interpreter.submit(_import_everything).result()
        yield lambda case: interpreter.submit(_call, case).result()


@contextmanager
def job(folder: Path) -> Iterator[Callable[[Case], None]]:
    """`bidray submit` to the tests' cluster on this machine: two nodes of one CPU."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from ray_cluster import ray_cluster

    with ray_cluster() as cluster, chdir(folder):
        yield lambda case: shell("submit", "--address", cluster.url, "--", *words(case))


DOORS = {door.__name__: door for door in (cli, python, job)}
