from collections.abc import Callable
from typing import Annotated, Any

import typer

from bidray.cli.common import Json, emit

Url = Annotated[
    str, typer.Option("--address", help="The URL of Ray's dashboard.", metavar="URL", envvar="RAY_API_SERVER_ADDRESS")
]
Job = Annotated[str, typer.Argument(help="A job's id, from `submit` or `jobs list`.", metavar="JOB")]
COLUMNS = ("id", "status", "exit_code", "started", "ended", "command")


def register(app: typer.Typer) -> None:
    @app.command(context_settings={"allow_interspersed_args": False})
    def submit(
        address: Url,
        command: Annotated[list[str], typer.Argument(help="Any bidray command.", metavar="-- COMMAND...")],
        wait: Annotated[bool, typer.Option(help="Follow the log and exit with the job's status.")] = True,
        as_json: Json = False,
    ) -> None:
        """Run a command as a job on a Ray cluster. The token comes from RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH."""
        from bidray import console, jobs

        job = _streaming(lambda: jobs.submit(command, address=address, wait=wait), as_json)
        if not wait:
            if not as_json:
                console.say(job["id"])
        elif job["status"] != "SUCCEEDED":
            console.note(f"job {job['id']} is {job['status']}: {job['message']}")
            code = job["exit_code"] or 1
            raise typer.Exit(code if code > 0 else 128 - code)  # a signal, as a shell reports it

    group = typer.Typer(help="List, watch and stop jobs on a Ray cluster.", no_args_is_help=True)
    app.add_typer(group, name="jobs")

    @group.command("list")
    def list_jobs(address: Url, as_json: Json = False) -> None:
        """List the cluster's jobs."""
        from bidray import jobs

        emit(lambda: jobs.list_jobs(address=address), lambda found: _table(found["jobs"]), as_json)

    @group.command()
    def status(job: Job, address: Url, as_json: Json = False) -> None:
        """Show a job's state."""
        from bidray import jobs

        emit(lambda: jobs.status(job, address=address), _show, as_json)

    @group.command()
    def logs(
        job: Job,
        address: Url,
        follow: Annotated[bool, typer.Option("--follow", help="Keep printing until the job ends.")] = False,
        as_json: Json = False,
    ) -> None:
        """Print a job's log."""
        from bidray import jobs

        found = _streaming(lambda: jobs.logs(job, address=address, follow=follow), as_json)
        if not (follow or as_json):
            print(found["logs"], end="")

    @group.command()
    def stop(job: Job, address: Url, as_json: Json = False) -> None:
        """Stop a job. Its command can be submitted again with --resume."""
        from bidray import jobs

        emit(lambda: jobs.stop(job, address=address), _show, as_json)


def _streaming(work: Callable[[], dict[str, Any]], as_json: bool) -> dict[str, Any]:
    """Do work that prints a log: to standard output, unless that is kept for JSON."""
    result: dict[str, Any] = {}

    def keep() -> dict[str, Any]:
        result.update(work())
        return result

    if as_json:
        emit(keep, _show, as_json)
    else:
        keep()
    return result


def _table(jobs: list[dict[str, Any]]) -> None:
    from bidray import console

    console.table(COLUMNS, [[job[column] for column in COLUMNS] for job in jobs])


def _show(job: dict[str, Any]) -> None:
    from bidray import console

    _table([job])
    console.say(job["message"])
