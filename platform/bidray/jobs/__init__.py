"""Run any bidray command as a job on a Ray cluster, and look after such jobs.

The cluster's token is read by Ray from RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH. It travels only in request headers.
"""

import json
import secrets
import shlex
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ray.job_submission import JobDetails, JobSubmissionClient

from bidray import cluster, console, ray_internals
from bidray.jobs import entry, shipping
from bidray.jobs.client import REPLY_TIMEOUT_SECONDS, LogPrinter, open_client
from bidray.watchdog import create_temporary_directory
from bidray_envs.errors import BidrayError

POLL_SECONDS = 0.5
_UNFINISHED = ("PENDING", "RUNNING")
_PACKAGE = "bidray_job"
_COMMAND = "bidray_command"  # the key in a job's metadata


def _describe(job: JobDetails) -> dict[str, Any]:
    def moment(milliseconds: int | None) -> str | None:
        return datetime.fromtimestamp(milliseconds // 1000, UTC).isoformat() if milliseconds else None

    return {
        "id": job.submission_id,
        "status": job.status.value,
        "exit_code": job.driver_exit_code,
        "command": (job.metadata or {}).get(_COMMAND, job.entrypoint),
        "started": moment(job.start_time),
        "ended": moment(job.end_time),
        "message": " ".join((job.message or "").partition(", last available logs")[0].split())[-500:],
    }


def _find(client: JobSubmissionClient, job: str) -> dict[str, Any]:
    missing = BidrayError(f"the cluster has no job {job!r}; see `bidray jobs list`")
    if not job.strip("."):  # in a URL, these ids name another path
        raise missing
    try:
        return _describe(client.get_job_info(quote(job, safe="")))
    except RuntimeError as error:
        if str(error).startswith("Request failed with status code 404"):
            raise missing from None
        raise


def _follow(client: JobSubmissionClient, job: str) -> str:
    """Copy the job's log to standard output until the job ends, and return it."""
    printer = LogPrinter(client, quote(job, safe=""))
    try:
        with printer.stream():  # its end is no signal: it stays open for three seconds after the job's
            while _find(client, job)["status"] in _UNFINISHED:
                time.sleep(POLL_SECONDS)
    except KeyboardInterrupt:
        console.note(f"no longer following job {job}, which was not stopped; see `bidray jobs logs|stop {job}`")
        raise
    return printer.print_remainder()


def submit(command: Sequence[str], *, address: str, wait: bool = True) -> dict[str, Any]:
    """Run the bidray command with these words on the cluster, with this installation's code.

    With `wait`, follow its log and return its end state. If the command has `--json`, its output is under `result`.
    """
    arguments = shipping.check_command(shlex.split(command) if isinstance(command, str) else command)
    job = f"bidray-{arguments[0]}-{secrets.token_hex(4)}"
    with create_temporary_directory("bidray-job-") as scratch:
        job_directory = Path(scratch, _PACKAGE)
        job_arguments = shipping.pack(arguments, job_directory)
        with open_client(address) as client:
            _start_job(client, job, job_directory, job_arguments, shlex.join(arguments))
            console.note(f"submitted job {job}")
            log = _follow(client, job) if wait else ""
            state = _find(client, job)
    if "--json" in arguments and state["exit_code"] == 0:
        with suppress(ValueError, StopIteration):
            state["result"] = json.loads(next(line for line in reversed(log.splitlines()) if line.startswith("{")))
    return state


def _start_job(client: JobSubmissionClient, job: str, job_directory: Path, arguments: list[str], title: str) -> None:
    program, code = f"{_PACKAGE}.entry", cluster.shipped_code()
    try:
        client.submit_job(
            submission_id=job,
            entrypoint=f'"${{{entry.INTERPRETER}:-python}}" -m {program} {shlex.join(arguments)}',
            runtime_env={
                **code,
                # A module and not a `working_dir`, which Ray deletes under a running job when two nodes share a disk.
                "py_modules": [*code["py_modules"], str(job_directory)],
                # The `worker_process_setup_hook` field would not reach the worker that starts the entrypoint.
                "env_vars": {ray_internals.WORKER_SETUP_HOOK_VARIABLE: f"{program}.name_interpreter"},
            },
            metadata={_COMMAND: title},
        )
    except RuntimeError as error:
        if f"{job} already exists" not in str(error):  # otherwise the reply to an earlier attempt was lost
            raise


def list_jobs(*, address: str) -> dict[str, Any]:
    """The cluster's submitted jobs, oldest first."""
    with open_client(address) as client:
        found = [job for job in client.list_jobs() if job.submission_id]
    return {"jobs": [_describe(job) for job in sorted(found, key=lambda job: job.start_time or 0)]}


def status(job: str, *, address: str) -> dict[str, Any]:
    with open_client(address) as client:
        return _find(client, job)


def logs(job: str, *, address: str, follow: bool = False) -> dict[str, Any]:
    """The job's state with its log so far; with `follow`, print the log as it grows and return when the job ends."""
    with open_client(address) as client:
        _find(client, job)
        log = _follow(client, job) if follow else client.get_job_logs(quote(job, safe=""))
        return {**_find(client, job), "logs": log}


def stop(job: str, *, address: str) -> dict[str, Any]:
    """End the job and return its last state. What it had finished stays, for `--resume`."""
    with open_client(address) as client:
        _find(client, job)
        client.stop_job(quote(job, safe=""))
        deadline = time.monotonic() + REPLY_TIMEOUT_SECONDS
        while (state := _find(client, job))["status"] in _UNFINISHED and time.monotonic() < deadline:
            time.sleep(0.2)
        return state
