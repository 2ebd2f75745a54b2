"""A dataset as AuctionNet's files: its trajectory CSV and, from stored impressions, one log per day."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from bidray_envs.dataset import Dataset
from bidray_envs.episodes import Episodes
from bidray_envs.features import COLUMN, STATE_SIZE
from bidray_envs.output import all_or_nothing, new_file
from bidray_envs.storage import Location

# Where AuctionNet's training scripts look, below their `data/traffic` folder.
TRAJECTORY_FILE = "training_data_rlData_folder/training_data_all-rlData.csv"
STEPS_AT_ONCE = 1 << 16


def export_auctionnet(dataset: Dataset, out: Location) -> dict[str, Any]:
    """Write the trajectory file alone if `out` ends in .csv, and otherwise a folder laid out like `data/traffic`."""
    if out.name.lower().endswith(".csv"):
        files = [_write(new_file(out), _trajectories(dataset))]
    else:
        with all_or_nothing(out):
            files = [_write(out / TRAJECTORY_FILE, _trajectories(dataset))]
            for day in dataset.days if dataset.manifest.has_impressions else []:
                files.append(_write(out / f"period-{day}.csv", dataset.scan_impressions([day])))
    return {"format": "auctionnet", "path": str(out), "days": len(dataset.days), "files": files}


def _write(file: Location, batches: Iterable[pa.RecordBatch]) -> dict[str, Any]:
    rows = 0
    with file.writing() as stream:
        for batch in batches:
            if not stream.tell():
                stream.write(",".join(batch.schema.names).encode() + b"\n")
            csv.write_csv(batch, stream, csv.WriteOptions(include_header=False))
            rows += len(batch)
    return {"path": str(file), "rows": rows}


def _trajectories(dataset: Dataset) -> Iterable[pa.RecordBatch]:
    for episodes in dataset.scan(dataset.days):
        step = max(STEPS_AT_ONCE // episodes.ticks, 1)
        for start in range(0, len(episodes), step):
            yield _rows(episodes[start : start + step])


def _rows(episodes: Episodes) -> pa.RecordBatch:
    episode, tick = np.nonzero(episodes.present)
    numbers = pa.array(episodes.state[episode, tick].ravel()).cast(pa.string())
    joined = pc.binary_join(pa.FixedSizeListArray.from_arrays(numbers, STATE_SIZE).cast(pa.list_(pa.string())), ", ")
    state = pc.binary_join_element_wise("(", joined, ")", "")
    done = episodes.terminated[episode, tick]
    following = pa.array(np.arange(1, len(tick) + 1), mask=done | np.append(np.diff(episode) != 0, True))
    # The total covers the ticks that the states cover, which in a slice of a trajectory file begin before its rows.
    first = episodes.state[np.arange(len(episodes)), episodes.present.argmax(1)].astype(float)
    before = (first[:, COLUMN["impressions"]] > 0) * (1 - first[:, COLUMN["budget_left"]]) * episodes.budget
    return pa.record_batch(
        {
            "deliveryPeriodIndex": episodes.day[episode],
            "advertiserNumber": episodes.advertiser[episode],
            "advertiserCategoryIndex": episodes.category[episode],
            "budget": episodes.budget[episode],
            "CPAConstraint": episodes.target[episode],
            "realAllCost": (before + episodes.spend.sum(1, dtype=float))[episode],
            "realAllConversion": episodes.conversions.sum(1, dtype=float)[episode],
            "timeStepIndex": tick,
            "state": state,
            "action": episodes.action[episode, tick],
            "reward": episodes.conversions[episode, tick],
            "reward_continuous": episodes.expected[episode, tick],
            "done": done.astype(np.int8),
            "next_state": state.take(following),
        }
    )
