"""A plugin's own view of `sys.modules` and `sys.path`, so that projects with equal module names can share a process.

Modules keep their real names, which `pickle`, `torch.load` and `importlib` look up in `sys.modules`.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from threading import RLock
from types import CodeType, ModuleType
from typing import override

from bidray_envs.plugins.layout import BIDRAY_PACKAGES, Layout, is_library_directory

_lock = RLock()
_installed_scope: ImportScope | None = None
_is_exclusive = False  # whether `_installed_scope` is in `activate`, as opposed to published


class _SourceLoader(SourceFileLoader):
    """Ignores .pyc files: their stamp is the size and the mtime in seconds, which a quick edit leaves unchanged."""

    def __init__(self, name: str, path: str, loaded_sources: dict[Path, bytes]) -> None:
        super().__init__(name, path)
        self._loaded_sources = loaded_sources

    @override
    def get_code(self, fullname: str | None) -> CodeType:
        source = self._loaded_sources[Path(self.path)] = self.get_data(self.path)
        return self.source_to_code(source, self.path)


class ImportScope:
    """A meta path finder that owns every module it finds. Installed libraries and bidray stay shared."""

    def __init__(self, layout: Layout) -> None:
        self._locations = layout.locations
        self._sys_path = [*sys.path, *map(str, layout.search_path)]
        self._names: set[str] = set()  # of the modules that `find_spec` found
        self._modules: dict[str, ModuleType] = {}  # those modules, while they are not in `sys.modules`
        self._hidden_modules: dict[str, ModuleType] = {}  # the caller's, while this scope is installed
        self._shared_packages: set[str] = set()
        self._loaded_sources: dict[Path, bytes] = {}

    def is_stale(self) -> bool:
        """Whether a source file has changed since it was imported."""
        return any(not path.is_file() or path.read_bytes() != source for path, source in self._loaded_sources.items())

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Within the block, imports get this scope's modules. Afterwards the caller's own are back."""
        with _lock:
            previous = _switch_scope(self, True)
            caller_path, sys.path = sys.path, self._sys_path
            entry_count = len(sys.path)
            try:
                yield
            finally:
                self._sys_path, sys.path = sys.path, caller_path
                if len(self._sys_path) > entry_count:  # libraries, such as Ray, add directories on import
                    added = [entry for entry in self._sys_path if entry not in caller_path]
                    sys.path += [entry for entry in added if any(map(is_library_directory, Path(entry).parents))]
                _switch_scope(*previous)

    def publish(self) -> None:
        """Keep the modules importable outside `activate`, until another scope is published."""
        with _lock:
            _switch_scope(self, False)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in self._locations:
            spec = _create_spec(name, self._locations[name])
        elif path is None:
            spec = self._find_unlisted(name)
        else:
            spec = PathFinder.find_spec(name, path) if name.partition(".")[0] in self._names else None
        if spec:
            self._names.add(name)
            if isinstance(spec.loader, SourceFileLoader):
                spec.loader = _SourceLoader(name, spec.loader.path, self._loaded_sources)
        return spec

    def _find_unlisted(self, name: str) -> ModuleSpec | None:
        """A user's top-level module that the layout lacks: imported dynamically, or through a changed `sys.path`."""
        if name in sys.stdlib_module_names or name in BIDRAY_PACKAGES:
            return None
        if not _is_exclusive and PathFinder.find_spec(name):  # the caller may be the importer
            return None
        spec = PathFinder.find_spec(name, self._sys_path)
        if spec is None:
            return None
        locations = spec.submodule_search_locations or [spec.origin or ""]
        if any(is_library_directory(Path(location).parent) for location in locations):
            return None
        # A directory without __init__.py must not shadow what a later finder, such as an editable install's, provides.
        later_finders = sys.meta_path[sys.meta_path.index(PathFinder) + 1 :]
        return None if not spec.loader and any(finder.find_spec(name, None) for finder in later_finders) else spec

    def _install(self, is_exclusive: bool) -> None:
        """Unless `is_exclusive`, the caller keeps the modules that it imported from the same locations."""
        conflicts = {name for name in (*self._locations, *self._names) if "." not in name and name in sys.modules}
        shared = set() if is_exclusive else {name for name in conflicts if self._has_same_location(name)}
        if hidden := conflicts - shared:
            names = [name for name in list(sys.modules) if name.partition(".")[0] in hidden]
            self._hidden_modules = {name: sys.modules.pop(name) for name in names}
        self._shared_packages = shared
        sys.modules.update({name: self._modules.pop(name) for name in self._list_own_names() if name in self._modules})
        sys.meta_path = [self, *sys.meta_path]

    def _uninstall(self) -> None:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        self._modules |= {name: sys.modules.pop(name) for name in self._list_own_names() if name in sys.modules}
        sys.modules.update(self._hidden_modules)
        self._hidden_modules = {}

    def _list_own_names(self) -> list[str]:
        return [name for name in self._names if name.partition(".")[0] not in self._shared_packages]

    def _has_same_location(self, name: str) -> bool:
        return _get_location(sys.modules[name]) == _get_location(self._modules.get(name), self._locations.get(name))


def _switch_scope(scope: ImportScope | None, is_exclusive: bool) -> tuple[ImportScope | None, bool]:
    """Returns the arguments that switch back."""
    global _installed_scope, _is_exclusive
    previous = _installed_scope, _is_exclusive
    if _installed_scope:
        _installed_scope._uninstall()
    _installed_scope, _is_exclusive = scope, is_exclusive
    if scope:
        scope._install(is_exclusive)
    return previous


def _get_location(module: ModuleType | None, default: Path | None = None) -> Path | None:
    """The package directory or file of `module`."""
    location = next(iter(getattr(module, "__path__", ())), None) or getattr(module, "__file__", None)
    return Path(location).absolute() if location else default


def _create_spec(name: str, location: Path) -> ModuleSpec | None:
    file = location / "__init__.py" if location.is_dir() else location
    if file.is_file():
        return spec_from_file_location(name, file)
    spec = ModuleSpec(name, None, is_package=True)
    portions = [Path(entry, name) for entry in sys.path]
    spec.submodule_search_locations = [str(portion) for portion in [location, *portions] if portion.is_dir()]
    return spec
