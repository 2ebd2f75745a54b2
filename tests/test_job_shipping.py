"""Which arguments of a submitted command are uploaded, made absolute or left alone."""

import json
import re
import shlex
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
import typer
import yaml

from bidray.cli.application import create_app
from bidray.cli.parsing import parse_command
from bidray.jobs import entry, plugin_files, shipping
from bidray_envs.plugins import load_plugin
from processes import list_commands


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


def write_files(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def parse_values(arguments):
    return {parameter.name: values for parameter, values in parse_command(create_app(), arguments).values.items()}


def pack(command):
    """Return the job's values by parameter name. Its directory is ../job."""
    shutil.rmtree("../job", ignore_errors=True)
    return parse_values(shipping.pack(shipping.check_command(shlex.split(command)), Path("../job").resolve()))


@pytest.mark.parametrize(
    "command",
    [
        "simulate --days 3 --market dense --seat pid --seat fixed:1.5 --no-curves --out /o pricing=gsp",
        "export /run --format onnx --out /o",
        "evaluate pid online-lp --data /d --split test --protocol market --market sparse --against pid --budget 0.5",
        "train iql --data s3://bucket/d?region=x --out ~/o conversions=expected rate=0.5 decimal=.",
        "sweep gave-value-loss --data /d --out /o",
        "leaderboard iql 'gave grounded=false' --data /d --out /o",
        "report /board pid --data /d --out /o.html --baseline iql",
        "mechanism evaluate gsp optimal --data /d --split test",
        "mechanism frontier --data /d --out /o --metric ctr",
        "import /logs --out /o --encoding utf-8 --days 1-3 --column bid=offer",
    ],
)
@pytest.mark.parametrize("path_format", ["{}", "{}/manifest.json"])
def test_names_are_not_rewritten_beside_files_of_the_same_name(project, command, path_format):
    names = {name for name in re.split(r"[ =']+", command) if "/" not in name and name != "."}
    write_files({path_format.format(name): "{}" for name in names})
    assert pack(command) == parse_values(shlex.split(command))


@pytest.mark.parametrize(
    "command",
    [
        "train iql --data @d --eval-data=@e --out @iql --init @iql",
        "evaluate @iql pid @absent/run --data @d --against @iql",
        "simulate --days 1 --seat @iql --out @o",
        "inspect @absent",
        "export @iql --format onnx --out @p.onnx",
        "import @a.csv @logs --out @o",
        "import --out @o -- @-odd.csv",
        "report @iql --data @d --out @r.html --baseline @runs/iql",
        "pacing table @iql --data @log --out @t.csv",
        "mechanism evaluate gsp @iql --data @d",
    ],
)
def test_relative_paths_become_absolute(project, command):
    write_files({"iql/run.json": "{}"})
    assert pack(command.replace("@", "")) == parse_values(shlex.split(command.replace("@", f"{project}/")))


def test_path_settings_become_absolute(project):
    write_files({"base/run.json": "{}", "week/manifest.json": "{}", "table.npy": ""})
    overrides = pack("train sorl --data d --out o start=base logs=[week] table=table.npy label=week")["overrides"]
    expected = [f'start="{project}/base"', f'logs=["{project}/week"]', f'table="{project}/table.npy"', "label=week"]
    assert overrides == expected


def test_every_path_metavar_has_a_rule(project):
    write_files({"file": "{}", "file.py": ""})
    rewriter = shipping._Rewriter(project / "job")
    for _, command in list_commands(typer.main.get_command(create_app())):
        for parameter in command.params:
            if re.search("PATH|FILE|DIR|DATASET|RUN|LOG|POLICY", parameter.metavar or ""):
                assert rewriter.rewrite_value(parameter, "./file") != "./file", parameter.name


def test_config_files_are_uploaded_with_the_plugins_that_they_name(project):
    write_files(
        {
            "sweeps/mine.yaml": "algorithm: code/mine.py:Mine\ntrials: 3",
            "sweeps/code/mine.py": "from helpers.sizes import WIDTH\nclass Mine: width = WIDTH",
            "sweeps/code/helpers/__init__.py": "",
            "sweeps/code/helpers/sizes.py": "WIDTH = 7",
            "sweeps/code/private.py": "",
            "small": "updates: 5",
        }
    )
    values = pack("bidray sweep sweeps/mine.yaml --config=small --data d --out o")
    shutil.rmtree("sweeps")
    with chdir("../job"):
        assert yaml.safe_load(Path(*values["config"]).read_text()) == {"updates": 5}
        sweep_file = Path(*values["name"])
        assert load_plugin(str(sweep_file.parent / yaml.safe_load(sweep_file.read_text())["algorithm"])).width == 7
        assert not list(Path().rglob("private.py"))
        assert entry.unmet(json.loads(Path(entry.NEEDS).read_text())) == []


PACKAGE_FILES = {
    "team/__init__.py": "",
    "team/base.py": "FACTOR = 2",
    "team/unimported.py": "",
    "team/weight.txt": "3",
    "team/.env": "",
    "team/strategy/__init__.py": "",
    "team/strategy/my own.py": (
        "from pathlib import Path\nfrom ..base import FACTOR\n"
        "class Mine: weight = FACTOR * int((Path(__file__).parents[1] / 'weight.txt').read_text())"
    ),
}


def test_a_plugins_whole_package_is_uploaded(project):
    write_files(PACKAGE_FILES)
    (policy,) = pack("evaluate 'team/strategy/my own.py:Mine scale=2' --data d")["policies"]
    (algorithm,) = pack("""leaderboard '"team/strategy/my own.py:Mine" hidden=[8]' --data d --out o""")["algos"]
    plugin, override = shlex.split(algorithm)
    assert (policy, override) == (f"{plugin} scale=2", "hidden=[8]")
    shutil.rmtree("team")
    with chdir("../job"):
        assert load_plugin(plugin).weight == 6
        assert list(Path().rglob("unimported.py")) and not list(Path().rglob(".env"))


def test_large_package_data_is_left_out_with_a_note(project, monkeypatch, capsys):
    write_files(PACKAGE_FILES)
    monkeypatch.setattr(plugin_files, "MAX_PACKAGE_DATA_BYTES", 0)
    pack("train 'team/strategy/my own.py:Mine' --data d --out o")
    assert {file.suffix for file in Path("../job/files").rglob("*") if file.is_file()} == {".py"}
    assert "uploading only its .py files" in capsys.readouterr().err
