"""The commands that run locally or as a job, and the process that runs one: signals, errors and exit status."""

import atexit
import gc
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module

import typer

from bidray.cli.parsing import StrictGroup
from bidray_envs.errors import BidrayError
from bidray_envs.extras import require_supported_system

SIGTERM_EXIT_STATUS = 128 + signal.SIGTERM
SIGTERM_CLEANUP_TIMEOUT_SECONDS = 10

# In the order of --help.
_COMMAND_MODULES = (
    *("quickstart", "simulate", "importing", "inspect", "train", "evaluate", "sweep", "leaderboard", "report"),
    *("export", "pacing", "mechanism"),
)


def create_app() -> typer.Typer:
    """Return an application with every command except `submit` and `jobs`."""
    app = typer.Typer(
        cls=StrictGroup,
        help="Train, sweep and evaluate ad auto-bidding policies on Ray.",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )
    for module in _COMMAND_MODULES:
        import_module(f"bidray.cli.{module}").register(app)
    return app


def run_app(app: Callable[..., object]) -> None:
    """Call `app(prog_name=...)` as the whole work of this process."""
    gc.set_threshold(100_000)  # by default, collections take up to a quarter of the time of the imports
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # a Ray call outside `cluster.connect` fails instead of starting Ray
    atexit.register(_hide_triton_leak_report)
    try:
        with _exit_on_sigterm(), exit_on_mistake():
            require_supported_system()
            app(prog_name="bidray")
    finally:
        gc.freeze()  # skips the collection at exit


@contextmanager
def exit_on_mistake() -> Iterator[None]:
    try:
        yield
    except (BidrayError, OSError) as error:
        print("error:", *str(error).split(), file=sys.stderr)
        sys.exit(2)


@contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Unwind on SIGTERM as on Ctrl-C, then exit with 143. The kernel drops SIGTERM for a PID 1 without a handler."""
    is_terminating = False

    def handle_sigterm(*_: object) -> None:
        nonlocal is_terminating
        if not is_terminating:  # a repeated signal must not interrupt the cleanup
            is_terminating = True
            # In case the cleanup blocks, or user code catches the exception.
            forced_exit = threading.Timer(SIGTERM_CLEANUP_TIMEOUT_SECONDS, os._exit, [SIGTERM_EXIT_STATUS])
            forced_exit.daemon = True
            forced_exit.start()
            raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, handle_sigterm)
    try:
        yield
    finally:
        if is_terminating:
            sys.exit(SIGTERM_EXIT_STATUS)


def _hide_triton_leak_report() -> None:
    """Discard standard error during interpreter teardown, when Triton lists its uncollected objects as leaks.

    torch's optimizers import Triton even without a GPU. `os._exit` would also avoid the report, but would not flush
    the files that user code left open.
    """
    if "triton" in sys.modules:
        sys.stderr.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
