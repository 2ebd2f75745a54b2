"""Stored JSON and weights: versions, missing keys and corruption."""

import json
import shutil
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bidray
from bidray import runs
from bidray_algos import weights
from bidray_algos.policy import Policy
from bidray_envs import formats
from bidray_envs.errors import BidrayError
from bidray_envs.formats import Format
from bidray_envs.storage import Location

STORED = Path(__file__).parent / "stored" / "v1"
FORMATS = {value.file: value for value in vars(formats).values() if isinstance(value, Format)}


def test_every_version_up_to_the_current_one_is_migrated(tmp_path):
    directory = Location.of(tmp_path)
    migrations = (
        lambda content, _: {"cents": content["dollars"] * 100},
        lambda content, directory: content | {"name": directory.name},
    )
    current = Format("price", "price.json", 3, {"cents": int, "name": str}, migrations)
    expected = {"cents": 200, "name": tmp_path.name}
    for version, content in enumerate([{"dollars": 2}, {"cents": 200}, expected], start=1):
        (directory / "price.json").write_json({"format": "bidray-price", "version": version, **content})
        stored_bytes = (tmp_path / "price.json").read_bytes()
        assert current.read(directory) == expected
        assert (tmp_path / "price.json").read_bytes() == stored_bytes
    for version, message in {4: "upgrade bidray", 0: "damaged", None: "damaged", 1: "'dollars' is missing"}.items():
        (directory / "price.json").write_json({"format": "bidray-price", "version": version})
        with pytest.raises(BidrayError, match=message):
            current.read(directory)
    with pytest.raises(ValueError, match="needs 2 migrations"):
        Format("price", "price.json", 3)


def test_every_stored_description_matches_its_schema():
    files = [file for file in STORED.rglob("*.json") if file.name in FORMATS]
    assert {file.name for file in files} == set(FORMATS)
    assert all(FORMATS[file.name].read(Location.of(file.parent)) for file in files)


@pytest.mark.parametrize(
    ("relative_path", "keys", "expected_path"),
    [
        ("imported/manifest.json", ["has_prices"], "has_prices"),
        ("dataset/manifest.json", ["settings", "pricing"], "settings.pricing"),
        ("run/run.json", ["best"], "best"),
        ("run/run.json", ["history", 0, "seconds"], "history[0].seconds"),
        ("gave/policy.json", ["about", "seen"], "about.seen"),
        ("sweep/sweep.json", ["trials", 1, "status"], "trials[1].status"),
        ("leaderboard/leaderboard.json", ["rows", 0, "replay", 0, "daily"], "rows[0].replay[0].daily"),
        ("leaderboard/runs/pid/0/scores.json", ["replay"], "replay"),
        ("pacing-log/pacing.json", ["splits", "test"], "splits.test"),
        ("pid-gains/policy/gains.json", ["facts", "step"], "facts.step"),
        ("ugsp/mechanism.json", ["kind"], "kind"),
        ("frontier/frontier.json", ["points"], "points"),
    ],
)
def test_a_missing_key_is_named(tmp_path, relative_path, keys, expected_path):
    file = STORED / relative_path
    content = json.loads(file.read_text())
    del reduce(getitem, keys[:-1], content)[keys[-1]]
    (tmp_path / file.name).write_text(json.dumps(content))
    with pytest.raises(BidrayError) as caught:
        FORMATS[file.name].read(Location.of(tmp_path))
    assert f"{file.name} is damaged (the key {expected_path} is missing)" in str(caught.value)


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        ('"ticks": 24, "ticks":', "'ticks' is repeated"),
        ('"ticks": "24", "other":', "scaler.ticks='24' is not of type int"),
        ('"other": NaN, "ticks":', "NaN is not a JSON number"),
    ],
)
def test_ambiguous_or_mistyped_json_is_refused(tmp_path, replacement, message):
    (tmp_path / "policy.json").write_text((STORED / "gave/policy.json").read_text().replace('"ticks":', replacement, 1))
    with pytest.raises(BidrayError, match=message):
        formats.POLICY.read(Location.of(tmp_path))


@given(st.integers(0, 2**16), st.integers(1, 255))
def test_no_corrupt_byte_changes_the_weights_that_are_read(tmp_path_factory, offset, mask):
    module = torch.nn.Linear(8, 4)
    file = Location.of(tmp_path_factory.mktemp("weights") / "weights.safetensors")
    content = bytearray(weights.serialize_weights(module))
    content[offset % len(content)] ^= mask
    file.write_bytes(content)
    try:
        loaded = weights.load_weights(lambda: torch.nn.Linear(8, 4), file)
    except BidrayError as error:
        assert "is damaged" in str(error)
    else:
        torch.testing.assert_close(loaded.state_dict(), module.state_dict(), rtol=0, atol=0)


def test_a_policy_with_zeroed_weights_is_refused_by_every_reader(tmp_path):
    Policy.load(STORED / "gave").save(Location.of(tmp_path / "intact"))
    file = shutil.copytree(tmp_path / "intact", tmp_path / "corrupt") / "policy.safetensors"
    file.write_bytes(file.read_bytes()[:-96] + bytes(96))
    for read in (bidray.load_policy, bidray.inspect):
        assert read(tmp_path / "intact")
        with pytest.raises(BidrayError, match="does not match its checksum"):
            read(tmp_path / "corrupt")


def test_run_weights_without_a_checksum_are_verified_by_the_fingerprint(tmp_path):
    file = shutil.copytree(STORED / "run", tmp_path / "run") / runs.WEIGHTS
    assert runs.read_weights(file.parent)
    file.write_bytes(file.read_bytes()[:-96] + bytes(96))
    with pytest.raises(BidrayError, match="does not match its checksum"):
        runs.load_model(file.parent)
