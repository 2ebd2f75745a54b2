"""Users' own code, named as `FILE.py:Class`. A policy's name may go on with `key=value` arguments."""

import importlib
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from traceback import extract_tb
from typing import Any

from bidray_envs.errors import BidrayError, brief, unknown
from bidray_envs.plugins.layout import Layout, find_layout, is_library_directory
from bidray_envs.plugins.scope import ImportScope
from bidray_envs.settings import parse_overrides

_BIDRAY_DIRECTORY = Path(__file__).parents[1]
_class_plugins: dict[str, Plugin] = {}


def _split_name(name: str) -> tuple[str, str]:
    """The file, which is empty if `name` is no plugin's, and the text after its colon."""
    match = re.fullmatch(r"(.*?\.py):(.*)", name, re.DOTALL)
    return (match[1], match[2]) if match else ("", name)


def is_plugin(name: str) -> bool:
    return bool(_split_name(name)[0])


def absolute_plugin(name: str) -> str:
    """`name` with its file made absolute, so that it survives a change of directory. Other names pass through."""
    file, remainder = _split_name(name)
    return f"{os.path.abspath(os.path.expanduser(file))}:{remainder}" if file else name


def _find_plugin_layout(name: str) -> Layout:
    file = _split_name(absolute_plugin(name))[0]
    if not os.path.isfile(file):
        raise BidrayError(f"there is no file at {file}")
    return find_layout(Path(file))


def list_source_files(name: str) -> dict[str, Path]:
    """The plugin's file, first, and the user's modules that it imports, directly or not. No code is run.

    Keys are relative POSIX paths that do not depend on where the project is. If each file is copied to its key under
    one directory, the copy of the first loads as the original does, and has the same keys.
    """
    return _find_plugin_layout(name).sources


@contextmanager
def report_user_errors(context: str) -> Iterator[None]:
    """Re-raise an exception of user code as a one-line `BidrayError`, with the innermost line that the user wrote."""
    try:
        yield
    except BidrayError as error:
        raise BidrayError(f"{context}: {error}") from error
    except (Exception, SystemExit) as error:
        frames = [frame for frame in extract_tb(error.__traceback__) if _is_user_file(Path(frame.filename))]
        location = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        raise BidrayError(f"{context}: {type(error).__name__}: {brief(error)}{location}") from error


def _is_user_file(file: Path) -> bool:
    is_library = file.is_relative_to(_BIDRAY_DIRECTORY) or any(map(is_library_directory, file.parents))
    return file.is_absolute() and not is_library


class Plugin:
    """A new import of the file and of the user's modules behind it. Run the code of `value` in `scope.activate()`."""

    def __init__(self, name: str) -> None:
        self.name = absolute_plugin(name)
        file, remainder = _split_name(self.name)
        with report_user_errors(f"cannot read the arguments in {name!r}"):
            self.attribute, *assignments = shlex.split(remainder) or [""]
            self.arguments = parse_overrides(assignments)
        importlib.invalidate_caches()
        layout = _find_plugin_layout(name)
        self.scope = ImportScope(layout)
        with report_user_errors(f"{file} failed to load"), self.scope.activate():
            module = importlib.import_module(layout.module_name)
            self.value: Any = getattr(module, self.attribute, None)
        if self.value is None:
            classes = [key for key, value in vars(module).items() if isinstance(value, type)]
            raise unknown(f"class in {file}", self.attribute, classes)


def load_plugin(name: str) -> type:
    """The named class: the same object until one of its source files changes.

    Its modules stay importable until the next call, so that its methods can import them.
    """
    name = absolute_plugin(name)
    plugin = _class_plugins.get(name)
    if plugin is None or plugin.scope.is_stale():
        plugin = Plugin(name)
    if plugin.arguments or not isinstance(plugin.value, type):
        raise BidrayError(f"{name} must name a class, without arguments")
    _class_plugins[name] = plugin
    plugin.scope.publish()
    return plugin.value
