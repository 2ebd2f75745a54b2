"""What every command shares: repeated options, signals and a clean exit."""

import subprocess
import sys

import pytest
import typer

from bidray.cli import app
from bidray.cli.common import column_mapping
from bidray.cli.parsing import parse_command
from bidray_envs.errors import BidrayError
from processes import list_commands


def run_as_command(body, directory):
    """Run `body` as the work of a `bidray` process."""
    program = f"from bidray.cli.application import run_app\nrun_app(lambda prog_name: exec({body!r}, globals()))"
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=directory, timeout=120)


def test_every_single_valued_option_is_rejected_when_repeated():
    cases = [
        (names, parameter.opts[0])
        for names, command in list_commands(typer.main.get_command(app))
        for parameter in command.params
        if parameter.param_type_name == "option" and not (parameter.multiple or parameter.is_flag)
    ]
    assert {(("train",), "--data"), (("pacing", "ab"), "--seed"), (("submit",), "--address")} <= set(cases)
    root = typer.main.get_command(app)
    for names, option in cases:
        with pytest.raises(BidrayError, match=f"^{option} was given 2 times"):
            root([*names, option, "1", f"{option}=2"])


def test_contradicting_flags_are_rejected_and_repeatable_options_are_kept(cli, tmp_path):
    arguments = ["simulate", "--days", "1", "--out", str(tmp_path / "out")]
    rejected = cli(*arguments, "--curves", "--no-curves", status=2)
    assert rejected.stderr == "error: --curves/--no-curves was given 2 times, but takes one value; pass it once\n"
    parsed = parse_command(app, [*arguments, "--seat", "pid", "--seat", "--days", "--json", "--json"])
    assert {parameter.name: values for parameter, values in parsed.values.items()}["seat"] == ["pid", "--days"]


def test_a_column_cannot_be_mapped_to_two_titles():
    assert column_mapping(["budget=cap,bid=offer", "budget=cap"]) == {"budget": "cap", "bid": "offer"}
    with pytest.raises(BidrayError, match="maps budget to both 'cap' and 'limit'"):
        column_mapping(["budget=cap", "budget=limit"])


def test_sigterm_runs_cleanup_once_and_exits_with_143(tmp_path):
    body = """
import signal
try:
    signal.raise_signal(signal.SIGTERM)
finally:
    signal.raise_signal(signal.SIGTERM)
    print("cleaned up")
"""
    process = run_as_command(body, tmp_path)
    assert (process.returncode, process.stdout, process.stderr) == (143, "cleaned up\n", "")


def test_sigterm_ends_code_that_catches_every_exception(tmp_path):
    body = """
import contextlib, signal, time
from bidray.cli import application
application.SIGTERM_CLEANUP_TIMEOUT_SECONDS = 0.1
with contextlib.suppress(BaseException):
    signal.raise_signal(signal.SIGTERM)
time.sleep(600)
"""
    assert run_as_command(body, tmp_path).returncode == 143


def test_a_stray_ray_call_does_not_start_ray(tmp_path):
    process = run_as_command("import ray; ray.init = lambda: exit('default Ray'); ray.put(1)", tmp_path)
    assert "Ray has not been started" in process.stderr


def test_exit_flushes_open_files_and_prints_no_leak_report(tmp_path):
    pytest.importorskip("triton")
    process = run_as_command("import triton; log = open('log', 'w'); log.write('kept')", tmp_path)
    assert (process.returncode, process.stderr, (tmp_path / "log").read_text()) == (0, "", "kept")
