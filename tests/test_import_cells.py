"""Numbers, dates and ids as people and spreadsheets write them."""

from datetime import date

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bidray.importing import import_logs
from bidray_envs.dataset import Dataset
from bidray_envs.errors import BidrayError
from bidray_envs.logs.dates import DateParser
from bidray_envs.logs.identifiers import cast_numeric_ids, parse_numeric_id
from bidray_envs.logs.numbers import CellError, NumberFormat

HEADER = "deliveryPeriodIndex,advertiserNumber,pvIndex,timeStepIndex,budget,pValue,leastWinningCost\n"


def write_log(path, keys):
    """One impression for each (day, advertiser, impression id)."""
    path.parent.mkdir(exist_ok=True)
    path.write_text(HEADER + "".join(",".join(map(str, key)) + ",47,10,0.1,0.5\n" for key in keys), encoding="utf-8")
    return path


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("1,234.5", 1234.5),
        ("1.234,5", 1234.5),
        ("1\u00a0234,5", 1234.5),
        ("1'234.5", 1234.5),
        ("1,234,567", 1234567),
        ("1,20,000", 120000),
        ("0,125", 0.125),
        ("1234,567", 1234.567),
        ("1,5E-03", 0.0015),
        ("-$12.50", -12.5),
        ("12,50 €", 12.5),
        ("12.5%", 0.125),
        ("TRUE", 1),
    ],
)
def test_unambiguous_number_needs_no_decimal_mark(cell, expected):
    assert NumberFormat().parse_cell(cell) == expected


@pytest.mark.parametrize(
    ("other_cells", "expected"),
    [(["0.5", "12"], 1200), (["0,5"], 1.2), (["1,000,000"], 1200), (["12", "3,400"], None), (["0.5", "0,5"], None)],
)
def test_ambiguous_number_follows_unambiguous_cells_and_not_a_majority(other_cells, expected):
    number_format = NumberFormat.infer(None, ["1,200"] * 50 + other_cells, None)
    if expected:
        assert number_format.parse_cell("1,200") == expected
    else:
        with pytest.raises(CellError, match="--decimal"):
            number_format.parse_cell("1,200")


@given(st.integers(0, 10**9), st.integers(0, 4), st.booleans(), st.sampled_from(["point", "comma"]))
def test_formatted_number_round_trips(integer, decimals, is_grouped, mark):
    number = integer / 10**decimals
    cell = f"{number:{',' if is_grouped else ''}.{decimals}f}"
    cell = cell.translate(str.maketrans(",.", ".,")) if mark == "comma" else cell
    number_format = NumberFormat.infer(mark, [], None)
    assert number_format.parse_cell(cell) == number
    cast = number_format.cast_column(pa.array([cell]))
    assert cast is None or cast[0] == number


@pytest.mark.parametrize(
    "date_format",
    [
        *("%Y-%m-%d", "%Y/%m/%d", "%Y-%m-%d 00:00:00", "%d.%m.%Y", "%d.%m.%y", "%d %b %Y", "%d-%b-%y"),
        *("%B %d, %Y", "%A, %B %d, %Y", "%d/%m/%Y", "%m/%d/%Y", "%m/%d/%y", "%m/%d/%Y 12:00:00 AM", "%d-%m-%Y 0:00"),
    ],
)
@given(day=st.dates(date(2000, 1, 1), date(2060, 1, 1)))
def test_date_spelling_round_trips(date_format, day):
    parser = DateParser(None, lambda: [date(2024, 1, 31).strftime(date_format)])
    assert parser.parse_cell(day.strftime(date_format)) == int(day.strftime("%Y%m%d"))


def test_date_order_comes_from_any_file_or_the_option(tmp_path):
    ambiguous = write_log(tmp_path / "in" / "a.csv", [("03/04/2024", 0, 0)])
    with pytest.raises(BidrayError, match=r"line 2: .*20240403 with --date-order day-first and 20240304"):
        import_logs(ambiguous, tmp_path / "rejected")
    import_logs(ambiguous, tmp_path / "option", date_order="month-first")
    assert Dataset.open(tmp_path / "option").days == [20240304]
    write_log(tmp_path / "in" / "b.csv", [("13/04/2024", 0, 0)])
    import_logs(tmp_path / "in", tmp_path / "inferred")
    assert Dataset.open(tmp_path / "inferred").days == [20240403, 20240413]


def test_ids_that_parse_as_equal_floats_stay_distinct(tmp_path):
    ids = ["7", "007", "7e0", "acme", "Infinity", "inf", "4071e93856210347", "-1", "1", "true", "1.1", "1.10", 2**53]
    keys = [(0, advertiser, impression) for advertiser in ids for impression in ids]
    report = import_logs(write_log(tmp_path / "log.csv", keys), tmp_path / "out")
    assert report["trajectories"] == len(ids)
    assert set(report["names"]["advertiser"].values()) == set(map(str, ids)) - {"7", "1"}


@pytest.mark.parametrize("ids", [["7", "7.0", " 7", "7.00e+00"], ["Café X", "Café\u00a0X", "Cafe\u0301 X"]])
def test_spellings_of_one_id_are_merged(ids, tmp_path):
    keys = [(0, advertiser, impression) for impression, advertiser in enumerate(ids)]
    assert import_logs(write_log(tmp_path / "log.csv", keys), tmp_path / "out")["trajectories"] == 1


@given(st.text("0017.e-", max_size=5) | st.integers(0, 2**60).map(str))
def test_fast_id_path_agrees_with_the_general_one(cell):
    numbers = cast_numeric_ids(pa.array(["x", "1", cell])[1:])
    assert numbers is None or np.array_equal(numbers, [1, parse_numeric_id(cell)])
