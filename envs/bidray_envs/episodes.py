"""Advertiser-days in memory, and their Arrow form: one row per day, advertiser and tick."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import pyarrow as pa

from bidray_envs.features import COLUMN, FEATURES, STATE_SIZE, Campaigns, History, Tick
from bidray_envs.grid import POINTS, Curves

_PER_EPISODE = {"day": np.int64, "advertiser": np.int64, "category": np.int64, "budget": float, "target": float}
_PER_TICK = {
    **dict.fromkeys(["action", "spend", "conversions", "expected", "price"], np.float32),
    **dict.fromkeys(["terminated", "truncated"], bool),
}

# AuctionNet's log, column by column.
IMPRESSIONS = pa.schema(
    {
        "deliveryPeriodIndex": pa.int64(),
        "advertiserNumber": pa.int64(),
        "advertiserCategoryIndex": pa.int64(),
        "budget": pa.float64(),
        "CPAConstraint": pa.float64(),
        "timeStepIndex": pa.int32(),
        "remainingBudget": pa.float64(),
        "pvIndex": pa.int64(),
        "pValue": pa.float32(),
        "pValueSigma": pa.float32(),
        "bid": pa.float32(),
        "xi": pa.int8(),
        "adSlot": pa.int8(),
        "cost": pa.float32(),
        "isExposed": pa.int8(),
        "conversionAction": pa.float32(),
        "leastWinningCost": pa.float32(),
        "isEnd": pa.int8(),
    }
)


@dataclass(frozen=True)
class Episodes:
    """Advertiser-days, sorted by day and advertiser. Per-tick arrays are (episodes, ticks), and 0 where not present."""

    day: np.ndarray
    advertiser: np.ndarray
    category: np.ndarray
    budget: np.ndarray
    target: np.ndarray  # 0 for none
    present: np.ndarray  # a partial log lacks some ticks
    state: np.ndarray  # (episodes, ticks, STATE_SIZE)
    action: np.ndarray  # the multiplier
    spend: np.ndarray
    conversions: np.ndarray
    expected: np.ndarray  # summed value of shown impressions
    price: np.ndarray  # the tick's mean least winning cost; NaN when the log does not give it
    terminated: np.ndarray  # nothing more can be won after this tick: the day is over or the budget is spent
    truncated: np.ndarray  # the log stops here, before the campaign did
    curves: Curves | None = None

    def __len__(self) -> int:
        return len(self.day)

    def __getitem__(self, rows: Any) -> Episodes:
        return Episodes.from_arrays({name: array[rows] for name, array in self.arrays().items()})

    def arrays(self) -> dict[str, np.ndarray]:
        """Every array by name, those of the curves included."""
        return {name: getattr(self, name) for name in _ARRAYS} | (self.curves._asdict() if self.curves else {})

    @staticmethod
    def from_arrays(arrays: Mapping[str, np.ndarray]) -> Episodes:
        curves = Curves(arrays["centre"], arrays["table"]) if "table" in arrays else None
        return Episodes(**{name: arrays[name] for name in _ARRAYS}, curves=curves)

    @property
    def ticks(self) -> int:
        return self.present.shape[1]

    @property
    def campaigns(self) -> Campaigns:
        return Campaigns(self.budget, self.target, self.category, self.ticks)

    @property
    def opening_budget(self) -> np.ndarray:
        """The budget left at the first logged tick: all of it, unless the log starts late."""
        return self.budget * self.state[np.arange(len(self)), self.present.argmax(1), COLUMN["budget_left"]]

    @property
    def mean_value(self) -> np.ndarray:
        return self.state[..., COLUMN["value_now"]]

    @property
    def impressions(self) -> np.ndarray:
        return self.state[..., COLUMN["impressions_now"]]

    def observations(self) -> np.ndarray:
        """(episodes, ticks, features): the stored state, followed by the campaign features that follow from the log."""
        history, zero = History(self.campaigns), np.zeros(len(self))
        result = np.empty((len(FEATURES), self.ticks, len(self)), np.float32).T  # a feature at a time is quicker
        for t in range(self.ticks):
            result[:, t] = history.observe(zero, zero)
            outcome = self.spend[:, t], self.conversions[:, t], self.expected[:, t]
            history.record(Tick(self.impressions[:, t], zero, self.action[:, t], zero, zero, zero, *outcome))
        result[..., :STATE_SIZE] = self.state
        return result

    @staticmethod
    def concatenate(groups: Sequence[Episodes]) -> Episodes:
        if len(groups) == 1:
            return groups[0]
        arrays = [group.arrays() for group in groups]
        return Episodes.from_arrays({name: np.concatenate([each[name] for each in arrays]) for name in arrays[0]})

    def to_arrow(self) -> tuple[pa.Table, pa.Table | None]:
        """The trajectories and the curves, with the same keys in the same order."""
        episode, tick = np.nonzero(self.present)
        rows = np.s_[:] if self.present.all() else self.present.ravel()
        columns = {name: getattr(self, name).astype(kind)[episode] for name, kind in _PER_EPISODE.items()}
        columns["tick"] = tick.astype(np.int32)
        columns["state"] = _lists(self.state.astype(np.float32, copy=False).reshape(-1, STATE_SIZE)[rows])
        for name, kind in _PER_TICK.items():
            columns[name] = pa.array(getattr(self, name).astype(kind, copy=False).ravel()[rows], from_pandas=True)
        if not self.curves:
            return _table(columns), None
        curves = {name: columns[name] for name in ("day", "advertiser", "tick")}
        curves["centre"] = self.curves.centre.ravel()[rows]
        curves["table"] = _lists(self.curves.table.reshape(-1, 3 * POINTS)[rows])
        return _table(columns), _table(curves)

    @staticmethod
    def from_arrow(trajectories: pa.Table, curves: pa.Table | None, ticks: int) -> Episodes:
        day, advertiser, tick = (_values(trajectories, name) for name in ("day", "advertiser", "tick"))
        first = np.append(True, (np.diff(day) != 0) | (np.diff(advertiser) != 0))
        episode, count = np.cumsum(first) - 1, int(first.sum())

        def spread(values: np.ndarray, *shape: int) -> np.ndarray:
            if len(tick) == count * ticks:
                return values.reshape(count, ticks, *shape)
            result = np.zeros((count, ticks, *shape), values.dtype)
            result[episode, tick] = values.reshape(-1, *shape)
            return result

        arrays = {name: _values(trajectories, name)[first] for name in _PER_EPISODE}
        arrays |= {name: spread(_values(trajectories, name)) for name in _PER_TICK}
        arrays["present"] = spread(np.ones(len(tick), bool))
        arrays["state"] = spread(_values(trajectories, "state"), STATE_SIZE)
        if curves is not None:
            arrays |= {
                "centre": spread(_values(curves, "centre")),
                "table": spread(_values(curves, "table"), 3, POINTS),
            }
        return Episodes.from_arrays(arrays)


_ARRAYS = [field.name for field in fields(Episodes) if field.name != "curves"]


def _lists(matrix: np.ndarray) -> pa.Array:
    item = pa.field("element", pa.float32(), nullable=False)
    return pa.FixedSizeListArray.from_arrays(matrix.ravel(), type=pa.list_(item, matrix.shape[1]))


def _table(columns: dict[str, Any]) -> pa.Table:
    table = pa.table(columns)
    return table.cast(pa.schema([field.with_nullable(field.name == "price") for field in table.schema]))


def _values(table: pa.Table, name: str) -> np.ndarray:
    column = table[name].combine_chunks()
    return (column.flatten() if pa.types.is_fixed_size_list(column.type) else column).to_numpy(zero_copy_only=False)
