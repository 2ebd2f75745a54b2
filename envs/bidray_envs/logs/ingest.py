"""An import from start to finish: read the files, check the days against each other, write the dataset."""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import IO, Any

import numpy as np
import pyarrow as pa

from bidray_envs.dataset import Day, Manifest, Part, finish, impressions_writer, write_part
from bidray_envs.episodes import Episodes
from bidray_envs.errors import BidrayError, translate_os_errors
from bidray_envs.logs.columns import COLUMNS, OPTIONAL, OUTCOMES, Kind
from bidray_envs.logs.impressions import ImpressionLog
from bidray_envs.logs.inputs import Inputs
from bidray_envs.logs.options import ImportSettings
from bidray_envs.logs.reader import File, FileDay, Reader
from bidray_envs.logs.steps import MIXED_RATIO
from bidray_envs.logs.trajectories import TrajectoryLog
from bidray_envs.logs.validation import Diagnosis
from bidray_envs.logs.values import ContentError, DuplicateRowError
from bidray_envs.output import all_or_nothing
from bidray_envs.storage import Location

PART_STEPS = 1 << 15
ROW_GROUP_ROWS = 1 << 19
IMMATURE_SHARE, IMMATURE_DEVIATIONS = 0.9, 3.5


def ingest(inputs: Inputs, out: Location, settings: ImportSettings, advance: Callable[[float], None]) -> dict[str, Any]:
    """Write the dataset, or nothing, and return what was read and repaired. `advance` is told the bytes read."""
    kind: Kind = "impressions" if inputs.of_kind("impressions") else "trajectories"
    files = inputs.of_kind(kind)
    if settings.impressions and kind == "trajectories":
        raise BidrayError(f"{files[0].source} is a trajectory file and has no impressions; drop --impressions")
    with all_or_nothing(out), _open_scratch_file(out) as scratch:
        log, reader = _read_log(inputs, kind, settings, scratch, advance)
        notes = _assumptions(files, kind)
        if kind == "impressions" and (others := inputs.of_kind("trajectories")):
            trajectory_reader = Reader(others, settings, inputs.date_parser, TrajectoryLog(settings, scratch))
            notes.append(_check_covered(trajectory_reader, reader, advance))
        ticks, tick_note = (settings.ticks, None) if settings.ticks else log.ticks()
        notes += [tick_note] if tick_note else []
        advertiser_names = reader.names.setdefault("advertiser", {})
        agreement = replay_refusal = None
        if isinstance(log, ImpressionLog):
            diagnosis = log.diagnose(advertiser_names)
            notes += _report_diagnosis(diagnosis, files, reader.repairs)
            agreement, replay_refusal, has_prices = diagnosis.to_json(), diagnosis.replay_refusal, diagnosis.has_prices
            groups = log.episodes(ticks, diagnosis, reader.repairs)
        else:
            no_prices = log.why_no_prices()
            has_prices = not no_prices
            notes.append(
                f"{no_prices}, so the dataset has no curves and its states have no price features"
                if no_prices
                else "trajectory files have no impressions, so the dataset has no curves and cannot be replayed"
            )
            groups = log.episodes(ticks, reader.repairs, advertiser_names)
        try:
            parts = _write(out, log, groups, settings)
        except ContentError as error:
            raise reader.explain(error) from None
        report = {
            "source": kind,
            "rows": reader.rows.total(),
            "files": [
                {"path": str(file.source), "rows": reader.rows[file], "ignored_columns": file.layout.ignored}
                for file in files
            ],
            "skipped": inputs.passed_over,
            "repairs": {what: int(count) for what, count in reader.repairs.items() if count},
            "notes": notes,
            "names": {
                column: {str(code): names[code] for code in sorted(names)}
                for column, names in reader.names.items()
                if names
            },
        }
        manifest = Manifest(
            origin="imported",
            settings=settings.model_dump(mode="json") | report,
            ticks=ticks,
            has_curves=kind == "impressions" and not replay_refusal,
            has_prices=has_prices,
            agreement=agreement,
            replay_refusal=replay_refusal,
            has_impressions=settings.impressions,
        )
        dataset = finish(out, manifest, parts)
    by_day = [_maturity(dataset.records[day], settings.revenue) for day in dataset.days]
    return dataset.summary() | report | {"agreement": agreement, "replay_refusal": replay_refusal, "by_day": by_day}


@contextmanager
def _open_scratch_file(out: Location) -> Iterator[IO[bytes]]:
    directory = out.path if out.is_local else tempfile.gettempdir()
    with translate_os_errors("write a scratch file in", directory), tempfile.TemporaryFile(dir=directory) as scratch:
        yield scratch


def _read_log(
    inputs: Inputs,
    kind: Kind,
    settings: ImportSettings,
    scratch: IO[bytes],
    advance: Callable[[float], None],
    copies: Sequence[FileDay] = (),
) -> tuple[ImpressionLog | TrajectoryLog, Reader]:
    """Read the files of one kind. If some turn out to be copies of others, read again without those."""
    files = inputs.of_kind(kind)
    log = (ImpressionLog if kind == "impressions" else TrajectoryLog)(settings, scratch)
    reader = Reader(files, settings, inputs.date_parser, log, copies)
    duplicate_error = None
    for rows in reader.read(advance):
        try:
            if not duplicate_error:
                log.add(rows)
        except ContentError as error:
            if not isinstance(error, DuplicateRowError) or len(files) == 1 or copies:
                raise reader.explain(error) from None
            duplicate_error = error  # whether a file is a copy is known only at its end
    if not copies and (copies := reader.find_copies()):
        del log, reader
        scratch.seek(0)
        scratch.truncate()
        return _read_log(inputs, kind, settings, scratch, lambda _: None, copies)
    if duplicate_error:
        raise reader.explain(duplicate_error)
    if reader.logged_days:
        settings.check_requested_days(reader.logged_days)
    if not reader.days:
        left_out = reader.repairs["rows of other days left out"]
        raise BidrayError(
            f"--days and --exclude-days leave none of the {left_out:,} rows; check them against the files"
            if left_out
            else f"{files[0].source} has a header and no rows; there is nothing to import"
        )
    return log, reader


def _report_diagnosis(diagnosis: Diagnosis, files: Sequence[File], repairs: Counter[str]) -> list[str]:
    """The notes on the diagnosis. Raises for a log that cannot be imported."""
    if not diagnosis.findings:
        repairs["auctions of unknown or outlying price, which replay does not win"] += diagnosis.unknown_price_count
        return []
    finding = diagnosis.findings[0]
    if finding.cause.is_unit_error:
        others = f" and {len(files) - 1:,} more files" if files[1:] else ""
        raise BidrayError(f"{files[0].source}{others}: {finding.message}")
    lacking = "curves" if diagnosis.has_prices else "curves and no price features"
    return [f"{finding.message}. The dataset has no {lacking}: it trains, but gives no replayed score"]


def _assumptions(files: Sequence[File], kind: Kind) -> list[str]:
    notes = []
    if traffic_files := [file for file in files if file.layout.is_traffic_only]:
        notes.append(f"{traffic_files[0].source} has no bids, so its days can be replayed but not trained on")
    for name, title in COLUMNS[kind].items():
        lacking = [
            file.source
            for file in files
            if name not in file.layout.positions and not (name in OUTCOMES and file.layout.is_traffic_only)
        ]
        if lacking and OPTIONAL[name]:
            who = f"{lacking[0]} has" if len(lacking) == 1 else f"{len(lacking)} files have"
            notes.append(f"{who} no {title} column, so {OPTIONAL[name]}")
    return notes


def _check_covered(trajectories: Reader, logs: Reader, advance: Callable[[float], None]) -> str:
    """AuctionNet keeps trajectory files beside the logs that they came from. Those add nothing; others would."""
    for _ in trajectories.read(advance):
        if extra := trajectories.days.keys() - logs.days.keys():
            source = next(iter(trajectories.days[min(extra)])).source
            raise BidrayError(
                f"{source} is a trajectory file, and its day {min(extra)} is in none of the impression logs; "
                "import the two kinds separately"
            )
    return "the trajectory files were not used, as the impression logs cover their days"


def _write(
    out: Location, log: ImpressionLog | TrajectoryLog, groups: Iterable[Episodes], settings: ImportSettings
) -> list[Part]:
    parts, waiting = list[Part](), list[Episodes]()
    targets: dict[int, float] = {}

    def flush() -> None:
        name = f"{len(parts):06d}"
        if settings.impressions and isinstance(log, ImpressionLog):
            _write_impressions(out, name, log.impressions(waiting[0]))
        parts.append(write_part(out, name, Episodes.concatenate(waiting)))
        waiting.clear()

    for episodes in groups:
        days, starts = np.unique(episodes.day, return_index=True)
        for day, target in zip(days.tolist(), np.split(episodes.target, starts[1:]), strict=True):
            targets[day] = np.median(target[target > 0]) if target.any() else 0
        waiting.append(episodes)
        if settings.impressions or sum(group.present.size for group in waiting) >= PART_STEPS:
            flush()
    if waiting:
        flush()
    if not settings.mixed:
        values = {day.day: day.value / max(day.impressions, 1) for part in parts for day in part.days}
        _check_alike("mean value", values)
        _check_alike("median CPA target", targets)
    return parts


def _write_impressions(out: Location, name: str, batches: Iterable[pa.RecordBatch]) -> None:
    with impressions_writer(out, name) as writer:
        waiting = []
        for batch in batches:
            waiting.append(batch)
            if sum(map(len, waiting)) >= ROW_GROUP_ROWS:
                writer.write_table(pa.Table.from_batches(waiting))
                waiting = []
        if waiting:
            writer.write_table(pa.Table.from_batches(waiting))


def _check_alike(what: str, levels: dict[int, float]) -> None:
    """Refuse days that fall into two groups, far apart."""
    days = sorted((day for day in levels if levels[day] > 0), key=levels.__getitem__)
    for low, high in pairwise(days):
        if levels[high] >= MIXED_RATIO * levels[low]:
            raise ContentError(
                f"{{}}: day {high} has a {what} of {levels[high]:.3g}, but day {low} ({{}}) has {levels[low]:.3g}, "
                "as in a mix of dense and sparse days; import them separately, or add --mixed if they belong together",
                {"day": high},
                {"day": low},
            )


def _maturity(day: Day, revenue: bool) -> dict[str, Any]:
    """A day looks immature if its conversions fall short of those expected by more than chance explains."""
    chance = 0 if revenue else IMMATURE_DEVIATIONS * day.expected**0.5
    immature = day.conversions < min(IMMATURE_SHARE * day.expected, day.expected - chance)
    return {"day": day.day, "conversions": day.conversions, "expected": day.expected, "immature": immature}
