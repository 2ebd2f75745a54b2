"""The dataset on disk: a manifest and Parquet parts, each part holding whole days.

A part counts once its record, `parts/NAME.json`, exists; the dataset counts once its manifest says `complete`.
"""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from os import PathLike
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel, ValidationError

from bidray_envs.cache import cached
from bidray_envs.day_lists import parse_days
from bidray_envs.episodes import IMPRESSIONS, Episodes
from bidray_envs.errors import BidrayError, damaged, unknown
from bidray_envs.formats import DATASET
from bidray_envs.grid import POINTS
from bidray_envs.score import score
from bidray_envs.storage import Location
from bidray_envs.threads import map_ahead

MANIFEST = DATASET.file
PLANNED_DAYS = "parts/planned-days"  # lasts while a simulated dataset is unfinished
SPLITS = ("train", "validation", "test", "all")
HELD_OUT_SHARE = 0.1
CURVE_ROWS = 512  # decoded at a time: Parquet needs six times their size for it
MAX_READERS, READ_BYTES = 4, 100 << 20  # threads, and the size of the curves that they hold together


class Day(BaseModel):
    """One day's digest, and the sums that `inspect` reports."""

    day: int
    digest: str
    episodes: int
    impressions: float  # summed over advertisers, like the four that follow
    value: float
    spend: float
    conversions: float
    expected: float
    price: float | None  # mean over impressions
    budget_use: float  # summed over episodes, like the two that follow
    over_target: int
    score: float


class Part(BaseModel):
    name: str
    days: list[Day]
    sizes: dict[str, int]  # bytes, by table


class Manifest(BaseModel):
    origin: Literal["simulated", "imported"]
    settings: dict[str, Any]  # the market, or what was imported
    seed: int | None = None
    seats: list[str] = []  # trained policies that bid in the logging population
    seat_hashes: list[str] | None = None  # of those policies' weights or source; None if not recorded
    ticks: int
    has_curves: bool
    has_prices: bool = True
    has_impressions: bool = False
    agreement: dict[str, Any] | None = None  # of an import: the logged bids under replay, against the log's own results
    replay_refusal: str | None = None  # why an imported log cannot be priced by replay; None if it can
    complete: bool = False
    parts: list[Part] = []

    def get_replay_refusal(self) -> str | None:
        """Why replay, on curves or on impressions, would misprice this dataset; None if it would not."""
        if self.origin == "simulated" and (pricing := self.settings.get("pricing", "gsp")) != "gsp":
            return f"its market has pricing={pricing}, and replay charges second prices"
        return self.replay_refusal or (None if self.has_prices else "it lacks the prices of lost auctions")

    def explain_missing_curves(self) -> str:
        """The cause, for a dataset without usable response curves."""
        return self.get_replay_refusal() or "it has no response curves"


def write_manifest(root: Location, manifest: Manifest) -> None:
    DATASET.write(root, manifest.model_dump(mode="json"))


def read_manifest(root: Location) -> Manifest:
    if not (root / MANIFEST).exists():
        raise BidrayError(f"there is no dataset at {root}; make one with `bidray simulate` or `bidray import`")
    try:
        return Manifest.model_validate(DATASET.read(root))
    except ValidationError as error:
        raise BidrayError(f"{root / MANIFEST} is damaged at {error.errors()[0]['loc']}; restore it") from None


def _file(root: Location, table: str, name: str) -> Location:
    return root / table / f"{name}.parquet"


@contextmanager
def impressions_writer(root: Location, name: str) -> Iterator[pq.ParquetWriter]:
    """A writer of `IMPRESSIONS` rows, in any order, for the part `name`. Close it before calling `write_part`."""
    floats = ["pValue", "pValueSigma", "bid"]
    with (
        _file(root, "impressions", name).writing() as stream,
        pq.ParquetWriter(
            stream,
            IMPRESSIONS,
            compression="zstd",
            use_dictionary=[column for column in IMPRESSIONS.names if column not in floats],
            use_byte_stream_split=floats,
            write_page_checksum=True,
        ) as writer,
    ):
        yield writer


def write_part(root: Location, name: str, episodes: Episodes) -> Part:
    """Store whole days under `name`. Parts are read in the order of their first days."""
    sizes = {}
    for table_name, table in zip(("trajectories", "curves"), episodes.to_arrow(), strict=True):
        if table is not None:
            with _file(root, table_name, name).writing() as stream:
                pq.write_table(
                    table,
                    stream,
                    compression="zstd",
                    use_dictionary=False,
                    use_byte_stream_split=["state.list.element", "table.list.element"],
                    write_statistics=["day"],
                    write_page_checksum=True,
                    write_batch_size=1 << 16,
                )
                sizes[table_name] = stream.tell()
    if _file(root, "impressions", name).exists():
        sizes["impressions"] = _file(root, "impressions", name).size()
    part = Part(name=name, days=summarise_days(episodes), sizes=sizes)
    (root / "parts" / f"{name}.json").write_json(part.model_dump(mode="json"))
    return part


def summarise_days(episodes: Episodes) -> list[Day]:
    starts = [*np.unique(episodes.day, return_index=True)[1], len(episodes)]
    return [_summarise(episodes[start:end]) for start, end in pairwise(starts)]


def _summarise(day: Episodes) -> Day:
    digest = hashlib.sha256()
    for array in (day.day, day.advertiser, day.category, day.budget, day.target):
        digest.update(array.astype(np.float64).data)
    steps = (day.present, day.state, day.action, day.spend, day.conversions, day.expected, day.price)
    for array in (*steps, day.terminated, day.truncated):
        plain = np.nan_to_num(array.astype(np.float32, order="C"), copy=False) + np.float32(0)  # no -0.0
        digest.update(plain.data)
    for array in day.curves or ():
        digest.update(np.ascontiguousarray(array).data)
    spend, conversions = day.spend.sum(1, dtype=float), day.conversions.sum(1, dtype=float)
    impressions = day.impressions.astype(float)
    priced = impressions * np.isfinite(day.price)
    return Day(
        day=day.day[0],
        digest=digest.hexdigest(),
        episodes=len(day),
        impressions=impressions.sum(),
        value=(day.mean_value * impressions).sum(),
        spend=spend.sum(),
        conversions=conversions.sum(),
        expected=day.expected.sum(dtype=float),
        price=np.nansum(day.price * priced) / priced.sum() if priced.any() else None,
        budget_use=(spend / np.where(day.budget > 0, day.budget, 1)).sum(),
        over_target=((spend > day.target * conversions) & (day.target > 0)).sum(),
        score=score(conversions, spend, day.target).sum(),
    )


def finished_parts(root: Location) -> list[Part]:
    return [_read_part(file) for file in _list_part_files(root / "parts")]


def _list_part_files(directory: Location) -> list[Location]:
    return [directory / name for name in directory.listing() if re.fullmatch(r"\d+\.(json|parquet)", name)]


def _read_part(file: Location) -> Part:
    try:
        return Part.model_validate(file.read_json())
    except ValidationError as error:
        raise damaged(str(file), f"at {error.errors()[0]['loc']}") from None


def remove_part_files(root: Location, *directory_names: str) -> None:
    """Delete the numbered files in these directories of a dataset, and each directory that this leaves empty."""
    for directory in (root / name for name in directory_names):
        for file in _list_part_files(directory):
            file.remove()
        directory.remove_if_empty()


def finish(root: Location, manifest: Manifest, parts: Iterable[Part]) -> Dataset:
    """Mark the dataset as whole."""
    ordered = sorted(parts, key=lambda part: part.days[0].day)
    write_manifest(root, manifest.model_copy(update={"complete": True, "parts": ordered}))
    (root / PLANNED_DAYS).remove()
    remove_part_files(root, "parts")
    return Dataset.open(root)


@dataclass(frozen=True)
class Dataset:
    root: Location
    manifest: Manifest

    @staticmethod
    def open(path: str | PathLike[str] | Location) -> Dataset:
        """Open a finished dataset, checking that each of its files is there at its recorded size."""
        root = Location.of(path)
        manifest = read_manifest(root)
        if not manifest.complete or not manifest.parts:
            raise BidrayError(f"the dataset at {root} is unfinished; repeat the command that made it with --resume")
        found = {table: (root / table).listing() for table in manifest.parts[0].sizes}
        for part in manifest.parts:
            for table, size in part.sizes.items():
                if found.get(table, {}).get(f"{part.name}.parquet") != size:
                    file = _file(root, table, part.name)
                    raise BidrayError(f"{file} is missing or damaged; restore it or make the dataset again")
        if manifest.get_replay_refusal():  # Any stored curves would misprice the days, so nothing may read them.
            manifest = manifest.model_copy(update={"has_curves": False})
        return Dataset(root, manifest)

    @cached_property
    def records(self) -> dict[int, Day]:
        return {day.day: day for part in self.manifest.parts for day in part.days}

    @property
    def days(self) -> list[int]:
        return sorted(self.records)

    def fingerprint(self, days: Sequence[int] | None = None) -> str:
        """A hash of the trajectories and curves of `days` (default: all) that ignores how they are cut into parts."""
        digests = (self.records[day].digest for day in (self.days if days is None else sorted(days)))
        return hashlib.sha256("".join(digests).encode()).hexdigest()

    def split(self, name: str) -> list[int]:
        """The last tenth of the days is `test` and the tenth before it `validation`, at least a day each.

        Two days leave none for a test split of its own, and one day serves for everything: see `split_note`.
        """
        if name not in SPLITS:
            raise unknown("split", name, SPLITS)
        days = self.days
        held = max(1, round(len(days) * HELD_OUT_SHARE))
        if len(days) < 3:
            return {"train": days[:1], "validation": days[:1], "test": days[-1:], "all": days}[name]
        return {"train": days[: -2 * held], "validation": days[-2 * held : -held], "test": days[-held:], "all": days}[
            name
        ]

    @property
    def split_note(self) -> str | None:
        return {
            1: "the dataset has one day, so it serves for training, validation and test",
            2: "the dataset has two days, so the first serves for training and validation, the second for test",
        }.get(len(self.records))

    def select_days(self, days: str | int | Iterable[int]) -> list[int]:
        """The days of a list such as `7,9-12`, all of which the dataset must hold."""
        return self.check_days(parse_days(days))

    def require_curves(self, purpose: str) -> None:
        if not self.manifest.has_curves:
            cause = self.manifest.get_replay_refusal() or "simulate with curves or import an impression log"
            raise BidrayError(f"{self.root} has no response curves, which {purpose} needs: {cause}")

    def check_days(self, days: Iterable[int]) -> list[int]:
        chosen = sorted(set(days))
        missing = [day for day in chosen if day not in self.records]
        if missing or not chosen:
            wanted = f"day {missing[0]}" if missing else "such days"
            raise BidrayError(f"{self.root} has no {wanted}; its days run from {self.days[0]} to {self.days[-1]}")
        return chosen

    def _parts(self, days: Sequence[int]) -> Iterator[tuple[Part, list[int]]]:
        wanted = set(self.check_days(days))
        for part in self.manifest.parts:
            if chosen := [day.day for day in part.days if day.day in wanted]:
                yield part, chosen

    @contextmanager
    def _reading(self, table: str, part: Part) -> Iterator[pq.ParquetFile]:
        file = _file(self.root, table, part.name)
        try:
            with file.open() as stream:
                yield pq.ParquetFile(stream, page_checksum_verification=True)
        except (pa.ArrowException, OSError) as error:
            cause = str(error).splitlines()[0]
            raise BidrayError(f"{file} is damaged ({cause}); restore it or make the dataset again") from None

    def _read(self, table: str, part: Part) -> pa.Table:
        with self._reading(table, part) as file:
            rows = CURVE_ROWS if table == "curves" else 1 << 16
            return pa.Table.from_batches(file.iter_batches(rows, use_threads=False), file.schema_arrow)

    def map[Result](
        self, function: Callable[[Episodes], Result], days: Sequence[int], curves: bool = False
    ) -> Iterator[Result]:
        """`function` of the episodes of `days`, one part at a time and in order. Several threads work ahead."""
        if curves:
            self.require_curves("replay")

        def work(part: Part, chosen: list[int]) -> Result:
            tables = self._read("trajectories", part), self._read("curves", part) if curves else None
            episodes = Episodes.from_arrow(*tables, self.manifest.ticks)
            return function(episodes if len(chosen) == len(part.days) else episodes[np.isin(episodes.day, chosen)])

        largest = max(sum(day.episodes for day in part.days) for part in self.manifest.parts)
        fitting = READ_BYTES // (largest * self.manifest.ticks * 3 * POINTS * 4) if curves else MAX_READERS
        return map_ahead(lambda task: work(*task), self._parts(days), min(max(fitting, 1), MAX_READERS))

    def scan(self, days: Sequence[int], curves: bool = False) -> Iterator[Episodes]:
        """The episodes of `days`, one part at a time."""
        return self.map(lambda episodes: episodes, days, curves)

    def load(self, days: Sequence[int], curves: bool = False) -> Episodes:
        return Episodes.concatenate(list(self.scan(days, curves)))

    def mapped(self, days: Sequence[int]) -> Episodes:
        """The episodes of `days` with their curves, memory-mapped from the node's cache."""
        groups = partial(self.map, Episodes.arrays, days, curves=True)
        return Episodes.from_arrays(cached(["episodes", self.fingerprint(days)], self.count(days), groups))

    def count(self, days: Sequence[int]) -> int:
        """How many episodes these days hold."""
        return sum(self.records[day].episodes for day in days)

    def scan_impressions(self, days: Sequence[int], columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
        """Stored `IMPRESSIONS` rows of `days`, in the order in which they were written."""
        if not self.manifest.has_impressions:
            raise BidrayError(f"{self.root} holds no impressions; make it with --impressions")
        key = "deliveryPeriodIndex"
        for part, chosen in self._parts(days):
            with self._reading("impressions", part) as file:
                for batch in file.iter_batches(1 << 18, columns=columns and list({key: 0, **dict.fromkeys(columns)})):
                    yield batch.filter(np.isin(batch[key].to_numpy(), chosen))

    def summary(self) -> dict[str, Any]:
        days = list(self.records.values())
        episodes, impressions = sum(day.episodes for day in days), sum(day.impressions for day in days)
        prices = [day.price for day in days if day.price is not None]
        return {
            "kind": "dataset",
            "path": str(self.root),
            "origin": self.manifest.origin,
            "days": len(days),
            "ticks": self.manifest.ticks,
            "trajectories": episodes,
            "has_curves": self.manifest.has_curves,
            "has_impressions": self.manifest.has_impressions,
            "replay_refusal": self.manifest.get_replay_refusal(),
            "agreement": self.manifest.agreement,
            "mean_value": sum(day.value for day in days) / max(impressions, 1),
            "mean_least_winning_cost": sum(prices) / len(prices) if prices else None,
            "budget_use": sum(day.budget_use for day in days) / episodes,
            "over_cpa_share": sum(day.over_target for day in days) / episodes,
            "mean_score": sum(day.score for day in days) / episodes,
            "fingerprint": self.fingerprint(),
        }
