"""The program of a submitted job: check the cluster, then run the command.

It is shipped apart from bidray, and imports nothing beyond Ray's own needs until it knows that the rest is installed.
"""

from __future__ import annotations  # an old Python must get far enough to be told so

import json
import os
import platform
import sys
from importlib import metadata
from pathlib import Path

NEEDS = "bidray_needs.json"
INTERPRETER = "BIDRAY_PYTHON"
INPUTS = ("--data", "--eval-data")
OUTPUT = "--out"


def name_interpreter() -> None:
    """Run by Ray as each worker starts, so that the job uses the workers' Python whatever is on the PATH."""
    os.environ[INTERPRETER] = sys.executable


def unmet(needs: dict[str, list[str]]) -> list[str]:
    """What this node lacks of the wanted Python and packages."""
    from packaging.requirements import Requirement

    lacking = []
    for wanted in map(Requirement, needs["python"] + needs["packages"]):
        try:
            found = platform.python_version() if wanted.name == "python" else metadata.version(wanted.name)
        except metadata.PackageNotFoundError:
            lacking.append(f"{wanted.name}{wanted.specifier} (not installed)")
        else:
            if not wanted.specifier.contains(found, prereleases=True):
                lacking.append(f"{wanted.name}{wanted.specifier} (has {found})")
    return lacking


def _refuse_if(lacking: list[str], node: str) -> None:
    if lacking:
        print(f"error: {node} lacks {', '.join(lacking)}; install that in the cluster's image", file=sys.stderr)
        sys.exit(2)


def option_values(words: list[str], options: tuple[str, ...]) -> list[str]:
    """The values of `options`, in words where each option stands apart from its value."""
    return [words[index + 1] for index, word in enumerate(words[:-1]) if word in options]


def _check_storage(words: list[str]) -> None:
    from bidray import cluster
    from bidray_envs.errors import BidrayError
    from bidray_envs.storage import Location

    for location in map(Location.of, option_values(words, INPUTS)):
        if not location.exists():
            raise BidrayError(f"the cluster has nothing at {location}; copy the data to storage that it shares")
        cluster.require_visible(location)
    for out in map(Location.of, option_values(words, (OUTPUT,))):
        with (out if out.exists() and not out.is_file() else out.parent).probe() as probe:
            cluster.require_visible(probe, called=out)


def main(words: list[str]) -> None:
    os.chdir(Path(__file__).parent)
    needs = json.loads(Path(NEEDS).read_text())
    _refuse_if(unmet(needs), "the cluster's head node")

    from bidray.cli.application import create_app, run_app

    def check_cluster_and_run(prog_name: str) -> None:
        from bidray import cluster

        with cluster.connect():
            for node, lacking in cluster.on_workers(unmet, needs).items():
                _refuse_if(lacking, f"node {node}")
            _check_storage(words)
            create_app()(prog_name=prog_name)

    run_app(check_cluster_and_run)


if __name__ == "__main__":
    main(sys.argv[1:])
