"""The `bidray` command. Each module here is thin, and imports its work late so that `--help` answers at once."""

from bidray.cli import jobs
from bidray.cli.application import create_app, exit_on_mistake, run_app

__all__ = ["app", "exit_on_mistake", "main"]

app = create_app()
jobs.register(app)


def main() -> None:
    run_app(app)
