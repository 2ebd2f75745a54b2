"""`FILE.py:Class` in the project layouts that plain Python imports."""

import importlib
import os
import py_compile
import shutil
import sys

import pytest

from bidray_envs.errors import BidrayError
from bidray_envs.plugins import Plugin, list_source_files, load_plugin, scope


@pytest.fixture(autouse=True)
def isolate_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    scope._switch_scope(None, False)
    for name in [name for name in sys.modules if name.partition(".")[0] == "team"]:
        del sys.modules[name]


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def write_project(directory, layout, factor):
    """Returns the name of a class whose `get_factor` imports `factor` through `layout`."""
    plugin_file, statement, factor_file, *empty_files = layout
    source = f"class Mine:\n    def get_factor(self):\n        {statement}\n        return FACTOR\n"
    write_files(directory, dict.fromkeys(empty_files, "") | {factor_file: f"FACTOR = {factor}\n", plugin_file: source})
    return f"{directory / plugin_file}:Mine"


def get_factor(plugin):
    with plugin.scope.activate():
        return plugin.value().get_factor()


PACKAGES = "team/__init__.py", "team/bids/__init__.py"
LAYOUTS = {
    "sibling": ("mine.py", "from tuning import FACTOR", "tuning.py"),
    "sibling in a package": ("team/mine.py", "from tuning import FACTOR", "team/tuning.py", PACKAGES[0]),
    "absolute": ("team/bids/mine.py", "from team.tuning import FACTOR", "team/tuning.py", *PACKAGES),
    "relative": ("team/bids/mine.py", "from ..tuning import FACTOR", "team/tuning.py", *PACKAGES),
    "submodule": ("team/mine.py", "from . import tuning; FACTOR = tuning.FACTOR", "team/tuning.py", PACKAGES[0]),
    "package attribute": ("team/mine.py", "from . import FACTOR", "team/__init__.py"),
    "class in __init__": ("team/__init__.py", "from .tuning import FACTOR", "team/tuning.py"),
    "namespace, absolute": ("team/bids/mine.py", "from team.tuning import FACTOR", "team/tuning.py"),
    "namespace, relative": ("team/bids/mine.py", "from ..tuning import FACTOR", "team/tuning.py"),
    "namespace above a package": ("team/bids/mine.py", "from ..tuning import FACTOR", "team/tuning.py", PACKAGES[1]),
    "module named as its package": ("team/team.py", "from team.tuning import FACTOR", "team/tuning.py"),
    "src": ("src/team/mine.py", "from team.tuning import FACTOR", "src/team/tuning.py", "src/team/__init__.py"),
    "src as a package": ("src/team/mine.py", "from src.team.tuning import FACTOR", "src/team/tuning.py"),
    "script beside src": ("scripts/mine.py", "from team.tuning import FACTOR", "src/team/tuning.py"),
    "another top-level package": ("bids/new/mine.py", "from team.tuning import FACTOR", "team/tuning.py"),
    "root before sibling": ("team/mine.py", "from tuning import FACTOR", "tuning.py", PACKAGES[0], "team/tuning.py"),
    "root with __init__": ("my-repo/team/mine.py", "from team.tuning import FACTOR", "my-repo/team/tuning.py",
                           "my-repo/__init__.py", "my-repo/team/__init__.py"),
    "dots in names": ("v1.2/my.bids.py", "from .tuning import FACTOR", "v1.2/tuning.py"),
    "file named as a library": ("bids/random.py", "import random; random.seed; from tuning import FACTOR", "tuning.py"),
    "library-named sibling": ("mine.py", "from numpy import pi; from tuning import FACTOR", "tuning.py", "numpy.py"),
    "import_module": ("mine.py", "import importlib; FACTOR = importlib.import_module('team.tuning').FACTOR",
                      "team/tuning.py"),
}  # fmt: skip
DYNAMIC_LAYOUTS = {
    "pickle": ("mine.py", "import pickle; FACTOR = pickle.loads(b'ctuning\\nFACTOR\\n.')", "tuning.py"),
    "sys.path": ("mine.py", "import sys; sys.path.insert(0, __file__[:-7] + 'lib'); from tuning import FACTOR",
                 "lib/tuning.py"),
    "library name at the root": ("bids/mine.py", "from statistics import FACTOR", "statistics.py", "pyproject.toml"),
}  # fmt: skip
all_layouts = pytest.mark.parametrize(
    "layout", (LAYOUTS | DYNAMIC_LAYOUTS).values(), ids=list(LAYOUTS | DYNAMIC_LAYOUTS)
)


@all_layouts
def test_two_checkouts_keep_their_own_modules(tmp_path, layout):
    path, finders = list(sys.path), list(sys.meta_path)
    old, new = (Plugin(write_project(tmp_path / name, layout, factor)) for name, factor in (("old", 1), ("new", 2)))
    assert [get_factor(plugin) for plugin in (old, new, old, new)] == [1, 2, 1, 2]
    assert (sys.path, sys.meta_path) == (path, finders) and not {"team", "tuning", "mine"} & sys.modules.keys()


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=list(LAYOUTS))
def test_a_copy_of_the_source_files_loads_like_the_original(tmp_path, layout):
    write_files(tmp_path / "project", {"unrelated.py": "", "team/unrelated.py": ""})
    sources = list_source_files(write_project(tmp_path / "project", layout, 3))
    assert not any("unrelated" in key for key in sources)
    write_files(tmp_path / "copy", {key: file.read_text() for key, file in sources.items()})
    shutil.rmtree(tmp_path / "project")
    copy_name = f"{tmp_path / 'copy' / next(iter(sources))}:Mine"
    assert get_factor(Plugin(copy_name)) == 3 and list(list_source_files(copy_name)) == list(sources)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=list(LAYOUTS))
def test_a_loaded_class_can_import_outside_its_scope(tmp_path, layout):
    old, new = write_project(tmp_path / "old", layout, 1), write_project(tmp_path / "new", layout, 2)
    assert [load_plugin(name)().get_factor() for name in (old, new, old)] == [1, 2, 1]


@pytest.mark.parametrize("edited_file", ["team/tuning.py", "team/mine.py"])
def test_an_edit_with_the_same_size_and_mtime_is_loaded(tmp_path, edited_file):
    name = write_project(tmp_path, ("team/mine.py", "from .tuning import FACTOR; FACTOR *= 1", "team/tuning.py"), 1)
    file = tmp_path / edited_file
    py_compile.compile(file)
    first = load_plugin(name)
    assert first().get_factor() == 1 and load_plugin(name) is first
    status = file.stat()
    file.write_text(file.read_text().replace("= 1", "= 7"))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert load_plugin(name)().get_factor() == get_factor(Plugin(name)) == 7


def test_the_callers_own_import_of_the_package_is_neither_used_nor_lost(tmp_path):
    old, new = (
        write_project(tmp_path / name, LAYOUTS["absolute"], factor) for name, factor in (("old", 1), ("new", 2))
    )
    sys.path.insert(0, str(tmp_path / "new"))
    tuning = importlib.import_module("team.tuning")
    write_files(tmp_path, {"new/team/tuning.py": "FACTOR = 3"})
    assert [get_factor(Plugin(name)) for name in (old, new)] == [1, 3] and sys.modules["team.tuning"] is tuning
    assert load_plugin(old)().get_factor() == 1
    load_plugin(new)
    assert sys.modules["team.tuning"] is tuning


def test_modules_from_the_working_directory_are_found_and_listed(tmp_path, monkeypatch):
    name = write_project(tmp_path, ("elsewhere/mine.py", "from team.tuning import FACTOR", "project/team/tuning.py"), 4)
    monkeypatch.chdir(tmp_path / "project")
    assert get_factor(Plugin(name)) == 4 and list(list_source_files(name)) == ["mine.py", "team/tuning.py"]


def test_a_world_writable_ancestor_provides_no_module(tmp_path):
    name = write_project(tmp_path, ("project/mine.py", "from tuning import FACTOR", "tuning.py"), 1)
    tmp_path.chmod(0o1777)
    assert list(list_source_files(name)) == ["mine.py"]


@pytest.mark.parametrize(
    "source, suffix, message",
    [
        ("class Mine: ...", "Mien", "did you mean 'Mine'"),
        ("class Mine: ...", "Mine size=2", "without arguments"),
        ("class Mine: ...", "Mine size", "expected key=value"),
        ("Mine = 3", "Mine", "must name a class"),
        ("class Mine", "Mine", "failed to load: SyntaxError"),
        ("\nimport absent_library", "Mine", r"ModuleNotFoundError.*mine.py, line 2\)"),
        ("raise SystemExit(1)", "Mine", "failed to load: SystemExit"),
    ],
)
def test_a_bad_plugin_raises_a_one_line_error(tmp_path, source, suffix, message):
    write_files(tmp_path, {"mine.py": source})
    with pytest.raises(BidrayError, match=message) as caught:
        load_plugin(f"{tmp_path}/mine.py:{suffix}")
    assert "\n" not in str(caught.value)
