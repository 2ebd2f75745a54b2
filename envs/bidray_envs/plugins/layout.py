"""Where a plugin's imports resolve in the user's project. Found from import statements, without running any code."""

import ast
import os
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib.machinery import PathFinder
from itertools import takewhile
from pathlib import Path
from stat import S_ISVTX
from typing import NamedTuple

BIDRAY_PACKAGES = ("bidray", "bidray_algos", "bidray_envs")
_ROOT_MARKERS = (".git", "pyproject.toml", "setup.py", "setup.cfg")


@dataclass(frozen=True)
class Layout:
    module_name: str  # of the plugin's file
    search_path: list[Path]  # for imports that no import statement names, such as those of `pickle.load`
    locations: dict[str, Path]  # the file or package directory of each top-level name, and of `module_name`
    sources: dict[str, Path]  # see `list_source_files`


class _Import(NamedTuple):
    """`from <level dots><parts> import <members>`."""

    level: int
    parts: list[str]
    members: list[str]


@cache
def is_library_directory(directory: Path) -> bool:
    """Whether `directory` holds the standard library or installed distributions."""
    return directory.is_relative_to(sysconfig.get_path("stdlib")) or any(directory.glob("*.dist-info"))


def find_layout(file: Path) -> Layout:
    """The root starts above the file's regular packages. Imports may move it, since namespace packages are unmarked."""
    default_root = next(parent for parent in file.parents if not _is_package(parent) or "." in parent.name)
    scan = _ImportScan(file, default_root)
    root = scan.infer_root()
    return (scan if root == default_root else _ImportScan(file, root)).to_layout()


class _ImportScan:
    """The user's modules that `file` imports, directly or not, if `root` is first on `sys.path`."""

    def __init__(self, file: Path, root: Path) -> None:
        self._file, self._root = file, root
        self._locations: dict[str, Path] = {}
        self._relative_roots: list[Path] = []  # the parent of each directory that a relative import names
        self._packages = [parent for parent in file.parents if root in parent.parents]
        self._files = dict.fromkeys([file, *(path / "__init__.py" for path in self._packages if _is_package(path))])
        self._candidates = _list_candidate_directories(file, root)
        pending = list(self._files)
        while pending:
            importer = pending.pop(0)
            for statement in _parse_imports(importer):
                new_files = [path for path in self._resolve(statement, importer) if path not in self._files]
                self._files |= dict.fromkeys(new_files)
                pending += new_files

    def _resolve(self, statement: _Import, importer: Path) -> list[Path]:
        if statement.level:
            if statement.level >= len(importer.parents):
                return []
            package = importer.parents[statement.level - 1]
            self._relative_roots.append(package.parent)
            return _find_files(package, statement)
        name = statement.parts[0]
        if name in self._locations:
            return _find_files(self._locations[name].parent, statement)
        for directory in self._candidates:
            location = _find_module(directory, name)
            if location and self._may_provide(location) and (files := _find_files(directory, statement)):
                self._locations[name] = location
                return files
        return []

    def _may_provide(self, location: Path) -> bool:
        """Whether imports of the top-level name at `location` should get it, and not an installed library."""
        name, directory = location.name.removesuffix(".py"), location.parent
        if name in BIDRAY_PACKAGES or name in sys.builtin_module_names:
            return False
        contains_plugin = self._file.is_relative_to(location)
        if is_library_directory(directory):
            return contains_plugin
        is_shared = directory.stat().st_mode & S_ISVTX  # such as /tmp, where any user can put a module
        if is_shared and not contains_plugin and directory not in (self._root, Path.cwd()):
            return False
        if not _is_library_name(name):
            return True
        if location.is_dir() and not _is_package(location):
            return False
        return location != self._file and (location in self._packages or _is_project_root(directory))

    def infer_root(self) -> Path:
        """The highest ancestor from which the imports name a package that contains the file."""
        parents = self._file.parents
        absolute_roots = [location.parent for location in self._locations.values() if location in parents]
        roots = [root for root in [*(absolute_roots or [self._root]), *self._relative_roots] if root in parents]
        return max(roots, key=parents.index)

    def to_layout(self) -> Layout:
        file = self._file
        module = file.parent if file.name == "__init__.py" and self._packages else file
        top_level = self._packages[-1] if self._packages else file
        parts = [part.replace(".", "_") for part in module.relative_to(self._root).parts]
        if module == file:
            parts[-1] = file.stem.replace(".", "_")
        if not self._may_provide(top_level) or self._locations.get(parts[0], top_level) != top_level:
            parts[0] = f"bidray_plugin_{parts[0]}"
        module_name = ".".join(parts)
        import_roots = list(dict.fromkeys([self._root, *(location.parent for location in self._locations.values())]))
        base = max((root for root in import_roots if root in file.parents), key=file.parents.index)
        if source_roots := [root.parent for root in import_roots if root.name == "src" and root.parent in base.parents]:
            base = max(source_roots, key=file.parents.index)
        sources = {}
        for path in self._files:
            if anchor := next((root for root in [base, *import_roots] if root in path.parents), None):
                sources[path.relative_to(anchor).as_posix()] = path
        search_path = [*import_roots, file.parent, *filter(_is_project_root, self._candidates)]
        locations = self._locations | {parts[0]: top_level, module_name: module}
        return Layout(module_name, list(dict.fromkeys(search_path)), locations, sources)


def _list_candidate_directories(file: Path, root: Path) -> list[Path]:
    """In order of precedence: `root`, the file's ancestors within its repository, the working directory, PYTHONPATH."""
    inner = list(takewhile(lambda parent: not (parent / ".git").exists(), file.parents))
    ancestors = [root, *file.parents[: len(inner) + 1], Path.cwd()]
    python_path = [Path(entry).absolute() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    candidates = [directory for ancestor in ancestors for directory in (ancestor, ancestor / "src")]
    return [directory for directory in dict.fromkeys([*candidates, *python_path]) if os.path.isdir(directory)]


def _is_package(directory: Path) -> bool:
    return os.path.isfile(directory / "__init__.py")


def _is_project_root(directory: Path) -> bool:
    project = directory.parent if directory.name == "src" else directory
    return project == Path.cwd() or any(os.path.exists(project / marker) for marker in _ROOT_MARKERS)


def _is_library_name(name: str) -> bool:
    libraries = [entry for entry in sys.path if is_library_directory(Path(entry).absolute())]
    return name in sys.stdlib_module_names or PathFinder.find_spec(name, libraries) is not None


def _find_module(directory: Path, name: str) -> Path | None:
    """In Python's order: a regular package, a module, a namespace package."""
    package, module = directory / name, directory / f"{name}.py"
    if not _is_package(package) and os.path.isfile(module):
        return module
    return package if os.path.isdir(package) else None


def _find_files(directory: Path, statement: _Import) -> list[Path]:
    """The files that `statement` runs if it resolves in `directory`."""
    files = [directory / "__init__.py"] if statement.level and _is_package(directory) else []
    for index, part in enumerate(statement.parts):
        location = _find_module(directory, part)
        if location is None:
            return files
        if not location.is_dir():
            return [*files, location] if index == len(statement.parts) - 1 else files
        directory = location
        if _is_package(directory):
            files.append(directory / "__init__.py")
    if statement.members == ["*"]:  # `__all__` may name any submodule
        return files + sorted(directory.glob("*.py"))
    return files + [path for member in statement.members for path in _find_files(directory, _Import(0, [member], []))]


def _parse_imports(file: Path) -> Iterator[_Import]:
    """Every import in the file, at any depth, including `import_module("name")`."""
    try:
        nodes = ast.walk(ast.parse(file.read_bytes()))
    except SyntaxError, OSError:  # reported if the module is imported
        return
    for node in nodes:
        match node:
            case ast.Import(names=aliases):
                yield from (_Import(0, alias.name.split("."), []) for alias in aliases)
            case ast.ImportFrom(module=module, names=aliases, level=level):
                yield _Import(level, module.split(".") if module else [], [alias.name for alias in aliases])
            case ast.Call(
                func=ast.Name(id="import_module" | "__import__") | ast.Attribute(attr="import_module"),
                args=[ast.Constant(value=str(name)), *_],
            ) if all(map(str.isidentifier, parts := name.lstrip(".").split("."))):
                yield _Import(len(name) - len(name.lstrip(".")), parts, [])
