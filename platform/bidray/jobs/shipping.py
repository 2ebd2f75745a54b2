"""Rewrite a command for a job: upload its config files and plugins, and make its other relative paths absolute.

A parameter's metavar declares what its values are. Values of any other parameter are never changed.
"""

import hashlib
import json
import os
import shlex
import shutil
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

from bidray.cli.application import create_app
from bidray.cli.common import names_and_overrides
from bidray.cli.parsing import parse_command
from bidray.jobs import entry
from bidray.jobs.plugin_files import copy_plugin
from bidray_envs.errors import BidrayError
from bidray_envs.plugins import is_plugin
from bidray_envs.settings import parse_overrides, read_config
from bidray_envs.storage import refuse_credentials

PATH_METAVARS = ("PATH", "DATASET", "RUN", "LOG", "FILE", "FILE...", "FILE.html")
_PATH_SETTINGS = ("start", "logs")  # of `sorl`


def check_command(command: Sequence[str]) -> list[str]:
    """Return the arguments of a command that a job can run, without a leading `bidray`."""
    arguments = list(map(str, command))
    for argument in arguments:
        refuse_credentials(argument)
    arguments = arguments[1:] if arguments[:1] == ["bidray"] else arguments
    if not arguments:
        raise BidrayError("there is no command to submit; give it after --, as in `-- simulate --days 10 --out PATH`")
    if arguments[0] in ("submit", "jobs") or any(argument.partition("=")[0] == "--address" for argument in arguments):
        raise BidrayError(
            "a job runs on the cluster that it is submitted to; it takes no --address, `submit` or `jobs`"
        )
    return arguments


def needs() -> dict[str, list[str]]:
    """The Python and packages that this installation of bidray requires."""
    about = metadata.metadata("bidray")
    packages = [line for line in about.get_all("Requires-Dist", []) if "extra ==" not in line]
    return {"python": [f"python{about['Requires-Python']}"], "packages": packages}


def pack(arguments: Sequence[str], job_directory: Path) -> list[str]:
    """Create `job_directory`, and return the command to run in it: its names, options, `--` and positional values."""
    command = parse_command(create_app(), arguments)
    job_directory.mkdir()
    shutil.copyfile(entry.__file__, job_directory / "entry.py")
    (job_directory / entry.NEEDS).write_text(json.dumps(needs()))
    rewriter = _Rewriter(job_directory)
    options, positionals = [], []
    for parameter, values in command.values.items():
        for value in values:
            if parameter.param_type_name == "argument":
                positionals.append(rewriter.rewrite_value(parameter, value))
            elif parameter.is_flag:
                options.append(parameter.opts[0] if value else parameter.secondary_opts[0])
            else:
                options += [parameter.opts[0], rewriter.rewrite_value(parameter, value)]
    return [*command.names, *options, "--", *positionals]


def _make_absolute(path: str) -> str:
    """URIs stay, and so does `~`, which the cluster expands."""
    return path if "://" in path or path.startswith("~") else os.path.abspath(path)


def _is_local_file(path: str) -> bool:
    return os.path.isfile(os.path.expanduser(path))


def _names_path(value: str, is_builtin: Callable[[str], bool]) -> bool:
    """Whether a value that may be a name or a path is a path. As in a local command, a built-in name wins."""
    return "/" in value or (os.path.exists(value) and not is_builtin(value))


# These import late, since they are needed only if a file has the same name as the value.
def _is_builtin_policy(name: str) -> bool:
    from bidray.policies import BASELINES

    return name in BASELINES or name.startswith("fixed:")


def _is_builtin_mechanism(name: str) -> bool:
    from bidray.mechanisms.loading import BUILT_IN

    return name in BUILT_IN


def _is_builtin_market(name: str) -> bool:
    from bidray_envs.market.presets import PRESETS

    return name in PRESETS


def _is_builtin_sweep(name: str) -> bool:
    from bidray.sweeps.spec import shipped_sweeps

    return name in shipped_sweeps()


class _Rewriter:
    """Each method returns the value for the job. Uploaded files get paths relative to `job_directory`."""

    def __init__(self, job_directory: Path) -> None:
        self._job_directory = job_directory

    def rewrite_value(self, parameter: Any, value: str) -> str:
        metavar = parameter.metavar or ""
        if "KEY=VALUE" in metavar and names_and_overrides([value])[1]:
            return self._rewrite_override(value)
        match metavar.partition(" ")[0], parameter.name:
            case "FILE", "config":
                return self._upload_config(value)
            case "NAME|FILE", name:
                is_builtin = _is_builtin_market if name == "market" else _is_builtin_sweep
                return self._upload_config(value) if _names_path(value, is_builtin) else value
            case "POLICY", "baseline" if "/" not in value and not is_plugin(value):
                return value  # the name of a row in the report
            case (("POLICY" | "POLICY..." | "PATH..."), _):
                return self._rewrite_policy(value)
            case "ALGO", _:
                return self._upload_plugin(value)
            case "ALGO...", _:
                return self._rewrite_leaderboard_entry(value)
            case "MECHANISM...", _:
                return _make_absolute(value) if _names_path(value, _is_builtin_mechanism) else value
            case kind, _:
                return _make_absolute(value) if kind in PATH_METAVARS else value

    def _rewrite_policy(self, value: str) -> str:
        if not is_plugin(value):
            return _make_absolute(value) if _names_path(value, _is_builtin_policy) else value
        file_stem, _, remainder = value.partition(".py:")
        class_name, *overrides = _split_arguments(remainder)
        plugin = self._upload_plugin(f"{file_stem}.py:{class_name}")
        return " ".join([plugin, *(shlex.quote(self._rewrite_override(override)) for override in overrides)])

    def _rewrite_leaderboard_entry(self, value: str) -> str:
        if "=" not in value:
            return self._upload_plugin(value)
        algorithm, *overrides = _split_arguments(value)
        return shlex.join([self._upload_plugin(algorithm), *map(self._rewrite_override, overrides)])

    def _rewrite_override(self, override: str) -> str:
        ((key, value),) = parse_overrides([override]).items()
        rewritten = self._rewrite_setting(key, value)
        return override if rewritten == value else f"{key}={json.dumps(rewritten, ensure_ascii=False, default=str)}"

    def _rewrite_setting(self, key: str, value: Any) -> Any:
        """Settings of users' classes declare no path type: a string is a path if it exists and has a `/` or suffix."""
        if isinstance(value, dict):
            return {
                name: self._rewrite_setting(key if name == "choices" else name, item) for name, item in value.items()
            }
        if isinstance(value, list):
            return [self._rewrite_setting(key, item) for item in value]
        if not isinstance(value, str):
            return value
        refuse_credentials(value)
        if is_plugin(value):
            return self._upload_plugin(value)
        if key == "market" and _is_local_file(value) and _names_path(value, _is_builtin_market):
            return self._upload_config(value)
        if os.path.exists(value) and (key in _PATH_SETTINGS or "/" in value or Path(value).suffix):
            return _make_absolute(value)
        return value

    def _upload_plugin(self, name: str) -> str:
        """Other names stay. A file that is not on this machine may be on the cluster."""
        file_stem, _, class_name = name.partition(".py:")
        if not is_plugin(name) or not _is_local_file(f"{file_stem}.py"):
            return name
        copy = copy_plugin(name, self._create_upload_directory(f"{file_stem}.py"))
        return f"{copy.relative_to(self._job_directory)}:{class_name}"

    def _upload_config(self, path: str) -> str:
        if not _is_local_file(path):
            return _make_absolute(path)
        file = Path(path).expanduser().absolute()
        copy = self._create_upload_directory(path) / file.name
        if not copy.exists():
            copy.touch()  # ends the recursion if the file names itself
            settings = read_config(file)
            rewritten = self._rewrite_setting("", settings)
            if is_plugin(algorithm := str(settings.get("algorithm"))):  # a sweep's plugin is relative to its file
                plugin = self._upload_plugin(os.path.join(file.parent, os.path.expanduser(algorithm)))
                is_uploaded = not os.path.isabs(plugin)
                rewritten["algorithm"] = (
                    os.path.relpath(self._job_directory / plugin, copy.parent) if is_uploaded else plugin
                )
            copy.write_text(yaml.safe_dump(rewritten, sort_keys=False))
        return str(copy.relative_to(self._job_directory))

    def _create_upload_directory(self, path: str) -> Path:
        """Each source file has its own directory, so that equal names do not collide."""
        digest = hashlib.sha256(os.fsencode(os.path.abspath(path))).hexdigest()[:8]
        directory = self._job_directory / "files" / digest
        directory.mkdir(parents=True, exist_ok=True)
        return directory


def _split_arguments(text: str) -> list[str]:
    try:
        return shlex.split(text) or [""]
    except ValueError as error:
        raise BidrayError(f"cannot read the arguments in {text!r}: {error}") from None
