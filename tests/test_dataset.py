import json
import shutil
import time
from datetime import date

import numpy as np
import pytest

from bidray_envs import dataset
from bidray_envs.dataset import Dataset, parse_days
from bidray_envs.errors import BidrayError
from bidray_envs.settings import parse_overrides, read_config
from bidray_envs.storage import Location
from bidray_envs.threads import map_ahead


@pytest.fixture
def copy(small_dataset, tmp_path):
    return shutil.copytree(small_dataset, tmp_path / "copy")


def rewrite(source, folder, groups):
    root = Location.of(folder)
    return dataset.finish(
        root, source.manifest, [dataset.write_part(root, f"p{n}", each) for n, each in enumerate(groups)]
    )


def test_the_fingerprint_ignores_the_cut_and_follows_the_content(small_dataset, tmp_path):
    source = Dataset.open(small_dataset)
    whole = source.load(source.days, curves=True)
    recut = rewrite(source, tmp_path / "a", [whole[whole.day >= 13], whole[whole.day < 13]])
    assert recut.fingerprint() == source.fingerprint()
    whole.curves.table[100, 3, 1, 60] += 1
    assert rewrite(source, tmp_path / "b", [whole]).fingerprint() != source.fingerprint()


def test_partial_episodes_come_back_as_written(small_dataset, tmp_path):
    source = Dataset.open(small_dataset)
    days = source.load(range(10), curves=True)
    days.present[3, :4] = days.present[7, 9:] = False
    stored = rewrite(source, tmp_path, [days]).load(range(10), curves=True)
    assert np.array_equal(stored.present, days.present)
    assert np.array_equal(stored.state, days.state * days.present[..., None])
    assert np.array_equal(stored.curves.table[days.present], days.curves.table[days.present])


def test_mapped_episodes_equal_loaded_ones(small_dataset):
    source = Dataset.open(small_dataset)
    loaded, mapped = source.load(range(3, 12), curves=True).arrays(), source.mapped(range(3, 12)).arrays()
    assert all(np.array_equal(mapped[name], loaded[name]) and not mapped[name].flags.owndata for name in loaded)


def test_work_ahead_keeps_its_order_and_stays_close():
    drawn = []
    results = map_ahead(lambda n: time.sleep(0.01 * (n % 2 == 0)) or -n, (drawn.append(n) or n for n in range(9)), 2)
    assert next(results) == 0 and len(drawn) <= 2
    assert list(results) == [-n for n in range(1, 9)]


def test_splits_are_whole_days_in_order(small_dataset):
    data = Dataset.open(small_dataset)
    assert [data.split(name) for name in ("train", "validation", "test")] == [list(range(16)), [16, 17], [18, 19]]
    assert data.split_note is None


def test_a_damaged_file_is_named(copy):
    file = copy / "curves" / "000010.parquet"
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    with pytest.raises(BidrayError, match=r"000010\.parquet is damaged"):
        Dataset.open(copy).load([16], curves=True)
    file.unlink()
    with pytest.raises(BidrayError, match=r"000010\.parquet is missing"):
        Dataset.open(copy)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"complete": False}, "unfinished"),
        ({"version": 2}, "upgrade"),
        ({"format": "x"}, "not describe"),
        ({"ticks": "x"}, "damaged"),
    ],
)
def test_a_bad_manifest_is_refused(copy, change, message):
    (copy / "manifest.json").write_text(json.dumps(json.loads((copy / "manifest.json").read_text()) | change))
    with pytest.raises(BidrayError, match=message):
        Dataset.open(copy)


@pytest.mark.parametrize(
    "days",
    [
        "20240228-20240301",
        "2024-02-28-2024-03-01",
        "2024-02-28..2024-03-01",
        "2024-02-28/2024-03-01",
        "2024-02-28, 20240229 - 2024-03-01",
        [date(2024, 2, 28), "2024-02-29", np.int64(20240301)],
    ],
)
def test_date_ranges_follow_the_calendar(days):
    assert parse_days(days) == [20240228, 20240229, 20240301]


def test_date_ranges_cross_years_and_reject_impossible_dates():
    assert parse_days("20231231-20240101") == [20231231, 20240101]
    assert parse_days("10000131-10000133") == [10000131, 10000132, 10000133]
    for days in ("2023-02-29", "2024-03-01..2024-02-28", [1.5]):
        with pytest.raises(BidrayError, match="cannot read the days"):
            parse_days(days)


def test_lists_of_days():
    assert parse_days("7, 9-11") == [7, 9, 10, 11]
    for bad in ("", "5-3", "x", "0-99999999999"):
        with pytest.raises(BidrayError, match="like 7,9-12"):
            parse_days(bad)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: " + "[" * 99, "nests deeper"),
        ("a: &x 1\nb: *x", "alias"),
        ("- 1", "key: value"),
        ("a: [", "not valid"),
        ("#" * 2**21, "larger"),
    ],
    ids=["deep", "alias", "list", "broken", "large"],
)
def test_bad_config_files_are_refused(tmp_path, text, message):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(BidrayError, match=message):
        read_config(tmp_path / "config.yaml")


def test_overrides_are_yaml():
    assert parse_overrides(["grounded=false", "hidden=[8, 8]"]) == {"grounded": False, "hidden": [8, 8]}
