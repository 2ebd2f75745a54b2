"""Users' own exploration logs: one row per campaign and day, read by the readers of `bidray_envs.logs`."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import Field

from bidray_envs.errors import BidrayError
from bidray_envs.limits import MAX_AMOUNT
from bidray_envs.logs.columns import Column, ColumnType, Layout, Vocabulary, lacking, plain_title
from bidray_envs.logs.dates import DateParser
from bidray_envs.logs.inputs import Inputs, Path
from bidray_envs.logs.options import FileSettings
from bidray_envs.logs.reader import Chunk, File
from bidray_envs.logs.values import RowError, Rows, refuse
from bidray_envs.output import all_or_nothing
from bidray_envs.pacing.campaigns import MAX_CAMPAIGN_DAYS
from bidray_envs.pacing.log import Log, LogManifest, usable
from bidray_envs.pacing.state import ACTIONS, DEFAULT_STEP, PAST, Days, Past, join, ratio, take
from bidray_envs.storage import Location

REQUIRED = ("campaign", "day", "days_left", "budget", "spend", "clicks")
FACTORS = ("kp_factor", "ki_factor")
CONTROL = ("control_spend", "control_clicks")
COLUMNS = (*REQUIRED, "action", *FACTORS, "propensity", *CONTROL, "control_budget", "bid", "max_bid")
HELD_OUT_SHARE = 0.2  # logs are short, and an interval needs several days
MAX_AGE = 10_000  # days of one campaign
_TYPES = {"campaign": ColumnType.NAME, "day": ColumnType.DAY}
_SCHEMA = {name: Column(name, _TYPES.get(name, ColumnType.NUMBER)) for name in COLUMNS}
_UPPER_BOUNDS = {"campaign": np.inf, "action": ACTIONS - 1, "propensity": 1}
_FACTOR_ROUNDING = 0.005


class GainLogSettings(FileSettings):
    step: float = Field(DEFAULT_STEP, gt=0, lt=1)
    """The share by which an action moved kp or ki."""
    propensity: float | None = Field(None, gt=0, le=1)
    """The chance of every logged action, for files without that column."""


class _Titles(Vocabulary):
    schema = _SCHEMA

    def __init__(self, mapping: Mapping[str, str], has_propensity: bool) -> None:
        super().__init__(mapping)
        aliases = self._names | {"campaignid": "campaign", "date": "day"}
        self._names = {title: name for title, name in aliases.items() if name not in self._mapped.values()}
        self._names |= self._mapped
        self._required = [*REQUIRED, *([] if has_propensity else ["propensity"])]

    def match(self, header: Sequence[str], file: str) -> Layout:
        names = [self._names.get(plain_title(title)) for title in header]
        required = [*self._required, *(FACTORS if set(FACTORS) & set(names) else ["action"])]
        required += CONTROL if {*CONTROL, "control_budget"} & set(names) else ()
        if missing := [name for name in required if name not in names]:
            raise lacking(file, header, missing, is_log=self.recognised(header) > 3)
        if twice := [name for name in COLUMNS if names.count(name) > 1]:
            raise BidrayError(f"{file} has two columns for {twice[0]}; choose one with --column {twice[0]}=NAME")
        return Layout("pacing", self.schema, header, {name: index for index, name in enumerate(names) if name})


def _parse_rows(cells: dict[str, pa.Array], file: File, date_parser: DateParser) -> Rows:
    rows = Rows(schema=_SCHEMA)
    for name, column in cells.items():
        rows.read(name, column, file.number_format, date_parser)
        rows.check(name, 0, _UPPER_BOUNDS.get(name, MAX_AMOUNT), whole=name in ("day", "days_left", "action"))
    return rows


def _clean(rows: Rows, settings: GainLogSettings) -> Days:
    """A chunk's checked rows, each with its `row` in the chunk. Rows without any cell are left out."""
    days = {name: rows[name] for name in COLUMNS}
    filled = np.isfinite(np.stack(list(days.values()))).sum(0) > 0
    known = {name: ~np.isnan(column) for name, column in days.items()}
    for name in REQUIRED[:4]:
        refuse(filled & ~known[name], f"{name} is empty; fill it in or drop the row")
    refuse(days["days_left"] == 0, "days_left is 0; count today, so that a campaign's last day has 1")
    refuse(days["propensity"] == 0, "propensity is 0, but the action was taken")
    for one, other in ("spend", "clicks"), CONTROL, FACTORS:
        refuse(known[one] != known[other], f"only one of {one} and {other} is given; give both or neither")

    steps = np.round((np.stack([days[name] for name in FACTORS]) - 1) / settings.step).clip(-1, 1)
    for name, step in zip(FACTORS, steps, strict=True):
        cause = f"{name} is {{}}, not 1 or 1 +/- {settings.step:g}; give your step with --step"
        refuse(np.abs(days[name] - 1 - step * settings.step) > _FACTOR_ROUNDING, cause, days[name])
    implied = 3 * (steps[0] + 1) + steps[1] + 1
    cause = "action is {}, which is not what kp_factor and ki_factor stand for; fix or drop one"
    refuse(np.abs(days["action"] - implied) > 0, cause, days["action"])
    days["action"] = np.fmax(days["action"], implied)
    acted = ~np.isnan(days["action"])
    refuse(known["propensity"] & ~acted, "there is a propensity and no action; give both or neither")
    if settings.propensity:
        days["propensity"] = np.where(acted & ~known["propensity"], settings.propensity, days["propensity"])
    days["action"] = np.nan_to_num(days["action"], nan=-1)
    scale = np.where(known["control_budget"], ratio(days["budget"], days["control_budget"], np.nan), 1.0)
    days |= {name: days[name] * scale for name in CONTROL}
    return take(days | {"row": np.arange(len(filled))}, filled)


def _chunks(files: Sequence[File], repairs: Counter[str]) -> Iterator[tuple[Chunk, dict[str, pa.Array]]]:
    for file in files:
        for chunk in file.chunks(file.layout.positions):
            yield chunk, chunk.parse(repairs)


def _place(files: Sequence[File], days: Days, row: int) -> str:
    chunks = (chunk for number, (chunk, _) in enumerate(_chunks(files, Counter())) if number == days["chunk"][row])
    return next(chunks).place(int(days["row"][row]))


def _read(inputs: Inputs, settings: GainLogSettings, repairs: Counter[str]) -> tuple[Days, list[str]]:
    """Every row once, by campaign name and day, and the names."""
    files = inputs.files
    groups, count = [], 0
    codes: dict[str, int] = {}
    for number, (chunk, cells) in enumerate(_chunks(files, repairs)):
        try:
            rows = _parse_rows(cells, chunk.file, inputs.date_parser)
            group = _clean(rows, settings)
        except RowError as error:
            raise BidrayError(f"{chunk.place(error.row)}: {error.cause}") from None
        codes |= {name: code for code, name in rows.names.get("campaign", {}).items()}
        repairs["lines of empty cells dropped"] += len(cells["day"]) - len(group["day"])
        groups.append(group | {"chunk": np.full(len(group["day"]), number)})
        if (count := count + len(group["day"])) > MAX_CAMPAIGN_DAYS:
            raise BidrayError(f"the files pass the limit of {MAX_CAMPAIGN_DAYS:,} campaign-days; import fewer")
    if not count:
        raise BidrayError(f"{files[0].source} has a header and no rows; there is nothing to import")
    days, names = join(groups), sorted(codes)
    name_codes = np.array([codes[name] for name in names], float)
    code_order = np.argsort(name_codes)
    days["campaign"] = code_order[np.searchsorted(name_codes, days["campaign"], sorter=code_order)]
    days = take(days, np.lexsort((days["day"], days["campaign"])))
    again = np.flatnonzero((np.diff(days["campaign"]) == 0) & (np.diff(days["day"]) == 0))
    same = [np.isclose(days[name][again], days[name][again + 1], 1e-9, 0, equal_nan=True) for name in COLUMNS]
    if len(clashes := again[~np.all(same, axis=0)]):
        first, second = (_place(files, days, row) for row in (clashes[0], clashes[0] + 1))
        raise BidrayError(f"{first} and {second} give one campaign's day differently; keep one of them")
    repairs["repeated rows dropped"] += len(again)
    return take(days, np.delete(np.arange(count), again)), names


def with_past(days: Days) -> Days:
    """Add each morning's `PAST` to rows that are sorted by campaign and day. Days without an outcome leave no trace."""
    age = np.arange(len(days["day"])) - np.searchsorted(days["campaign"], days["campaign"])
    if age.max() >= MAX_AGE:
        raise BidrayError(f"a campaign has more than the limit of {MAX_AGE:,} days; check the campaign and day columns")
    past, result = Past(days["campaign"].max() + 1), {name: np.empty(len(age)) for name in PAST}
    for rows in np.split(np.argsort(age, kind="stable"), np.bincount(age).cumsum()[:-1]):
        for name, column in past.recall(days["campaign"][rows]).items():
            result[name][rows] = column
        done = take(days, rows[np.isfinite(days["spend"][rows])])
        past.record(done["campaign"], done)
    return days | result


def ingest(paths: Path | Iterable[Path], out: Location, settings: GainLogSettings) -> dict[str, Any]:
    """Write the log, or nothing, and return its summary with what was read, repaired and assumed."""
    inputs = Inputs.find(paths, _Titles(settings.columns, settings.propensity is not None), settings)
    files = inputs.files
    repairs = Counter({"title lines above a header dropped": sum(file.titles for file in files)})
    with all_or_nothing(out):
        days, names = _read(inputs, settings, repairs)
        explored, waiting = usable(days), np.isnan(days["spend"])
        repairs["rows without a propensity or a budget, kept as history only"] += int((~explored & ~waiting).sum())
        repairs["rows without an outcome, kept for the lookup table"] += int(waiting.sum())
        calendar = np.unique(days["day"][explored]).astype(np.int64).tolist()
        held, notes = max(1, round(len(calendar) * HELD_OUT_SHARE)), []
        splits = {"train": calendar[: -2 * held], "validation": calendar[-2 * held : -held], "test": calendar[-held:]}
        if len(calendar) < 3:
            splits = {"train": calendar[:1], "validation": calendar[:1], "test": calendar[-1:]}
            notes.append("the log has fewer than three explored days, so training, validation and test share them")
        if np.isnan(days["control_spend"][explored]).any():
            notes.append("days without a control bucket are measured against the campaign's past, which is noisier")
        log = Log.write(out, LogManifest(step=settings.step, splits=splits), with_past(days), names)
    return log.summary() | {
        "files": [{"path": str(file.source), "ignored_columns": file.layout.ignored} for file in files],
        "skipped": inputs.passed_over,
        "repairs": {what: count for what, count in repairs.items() if count},
        "notes": notes,
    }
