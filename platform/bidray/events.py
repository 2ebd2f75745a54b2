"""TensorBoard's event files. Each directory has one, because TensorBoard keeps every file that it finds open."""

import io
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from bidray_envs.errors import translate_os_errors
from bidray_envs.storage import Location

BINS = 30
EVENT_FILE = "events.out.tfevents.bidray"
_HEADER_BYTES, _FOOTER_BYTES = 12, 4  # of a record: its 8-byte length with a checksum, and the payload's checksum


def write_series(folder: Location, updates: int, series: Mapping[str, Any]) -> None:
    """One point of each series. An array becomes a histogram."""
    summary = Summary()
    for tag, value in series.items():
        if np.ndim(value) == 0:
            summary.value.add(tag=tag, simple_value=value)
        elif (finite := np.asarray(value, float)[np.isfinite(value)]).size:
            summary.value.add(tag=tag, histo=_histogram(finite))
    _append_event(folder, updates, summary)


def write_trial(folder: Location, name: str, settings: Mapping[str, Any], updates: int, tag: str, score: float) -> None:
    """A row of the HParams tab. It has a folder to itself, since the tab makes a column of every series there."""
    shown = {key: value if isinstance(value, int | float | str) else str(value) for key, value in settings.items()}
    summary = hparams_pb(shown, trial_id=name)
    summary.value.add(tag=tag, simple_value=score)
    _append_event(folder, updates, summary)


def _histogram(values: np.ndarray) -> HistogramProto:
    counts, edges = np.histogram(values, BINS)
    sums = {"num": values.size, "sum": values.sum(), "sum_squares": values @ values}
    return HistogramProto(min=values.min(), max=values.max(), bucket_limit=edges[1:], bucket=counts, **sums)


def read_histograms(directory: Location, updates: int) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """The upper edges and counts of each histogram of one validation. Empty if its record is missing or corrupt."""
    histograms: dict[str, HistogramProto] = {}
    for name in directory.listing():
        if name.startswith("events.out.tfevents."):
            for record in _split_records((directory / name).read_bytes()):
                event = _parse_event(record)
                if event.step == updates and _frame_event(event) == record:
                    histograms |= {
                        value.tag: value.histo for value in event.summary.value if len(value.histo.bucket) > 1
                    }
    return {tag: (np.array(histo.bucket_limit), np.array(histo.bucket)) for tag, histo in histograms.items()}


def _frame_event(event: Event) -> bytes:
    record = io.BytesIO()
    RecordWriter(record).write(event.SerializeToString())
    return record.getvalue()


def _split_records(content: bytes) -> list[bytes]:
    """The complete records at the start of `content`."""
    records, start = [], 0
    while payload_bytes := int.from_bytes(content[start : start + 8], "little"):
        end = start + _HEADER_BYTES + payload_bytes + _FOOTER_BYTES
        if end > len(content):
            break
        records.append(content[start:end])
        start = end
    return records


def _parse_event(record: bytes) -> Event:
    with suppress(DecodeError):
        return Event.FromString(record[_HEADER_BYTES:-_FOOTER_BYTES])
    return Event()


def _append_event(directory: Location, updates: int, summary: Summary) -> None:
    """First drop a partial record and the points from `updates` on, so that a resumed run repeats none."""
    file, now = directory / EVENT_FILE, time.time()
    records = _split_records(file.read_bytes()) if file.exists() else []
    while len(records) > 1 and _parse_event(records[-1]).step >= updates:
        records.pop()
    new_record = _frame_event(Event(wall_time=now, step=updates, summary=summary))
    if records and file.is_local:
        # In place: a running TensorBoard would go on reading a file that was replaced.
        with translate_os_errors("write", file), open(file.path, "r+b") as stream:
            stream.truncate(stream.seek(sum(map(len, records))))
            stream.write(new_record)
    else:
        records = records or [_frame_event(Event(wall_time=now, file_version="brain.Event:2"))]
        file.write_bytes(b"".join([*records, new_record]))
