"""Copy the files that a `FILE.py:Class` plugin needs in order to load on another machine."""

import shutil
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

from bidray import console
from bidray_envs.plugins import list_source_files

MAX_PACKAGE_DATA_BYTES = 100 << 20  # Ray's limit for a whole upload is 512 MiB


def copy_plugin(name: str, output_directory: Path) -> Path:
    """Copy the plugin's file, the user's modules that it imports and its whole package. Return the file's copy."""
    sources = {Path(relative_path): file for relative_path, file in list_source_files(name).items()}
    plugin_path, plugin_file = next(iter(sources.items()))
    ancestors = zip(plugin_path.parents[:-1], plugin_file.parents, strict=False)
    if packages := list(takewhile(lambda ancestor: (ancestor[1] / "__init__.py").is_file(), ancestors)):
        package_path, package = packages[-1]
        sources |= {package_path / file.relative_to(package): file for file in _select_package_files(package)}
    for relative_path, file in sources.items():
        (output_directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, output_directory / relative_path)
    return output_directory / plugin_path


def _select_package_files(package: Path) -> list[Path]:
    files = list(_walk_visible_files(package))
    data_bytes = sum(file.stat().st_size for file in files if file.suffix != ".py")
    if data_bytes <= MAX_PACKAGE_DATA_BYTES:
        return files
    console.note(
        f"{package} holds {data_bytes >> 20:,} MiB of data files, above the limit of"
        f" {MAX_PACKAGE_DATA_BYTES >> 20} MiB; uploading only its .py files"
    )
    return [file for file in files if file.suffix == ".py"]


def _walk_visible_files(directory: Path) -> Iterator[Path]:
    for path in directory.iterdir():
        if path.name.startswith(".") or path.name == "__pycache__":
            continue
        if path.is_file():
            yield path
        elif path.is_dir(follow_symlinks=False) and not (path / "pyvenv.cfg").exists():
            yield from _walk_visible_files(path)
