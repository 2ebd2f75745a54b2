"""The daily lookup table: all that a bidding system needs, so that it loads no model."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import csv

from bidray_envs.errors import BidrayError
from bidray_envs.pacing.choice import GainPolicy, draw
from bidray_envs.pacing.log import Log
from bidray_envs.pacing.state import gain_factors, take
from bidray_envs.storage import Location

FORMAT_VERSION = 1
SUFFIXES = (".parquet", ".csv")
_FORMULA = r"^([=+@\t\r]|-.*\D)"  # how a cell that a spreadsheet would run begins


def lookup_table(log: Log, policy: GainPolicy, day: int, seed: int) -> pa.Table:
    """The gains of each campaign that has a row on `day`, from that morning's knowledge alone."""
    days = take(log.days, log.days["day"] == day)
    if not len(days["day"]):
        first, last = log.days["day"].min(), log.days["day"].max()
        raise BidrayError(f"{log.root} has no row on day {day}; its days run from {first} to {last}")
    days = take(days, np.unique(days["campaign"], return_index=True)[1])  # a short ring of days meets a day twice
    heads = policy.predict(days)
    probabilities = policy.choice.probabilities(heads, days)
    action = draw(probabilities, np.random.default_rng((seed, day)))
    chosen, (kp, ki) = (np.arange(len(action)), action), gain_factors(action, log.manifest.step).round(12)
    columns = {
        "campaign": pa.array(log.names[days["campaign"]], pa.string()),
        "day": days["day"],
        "action": action,
        "kp_factor": kp,
        "ki_factor": ki,
        "propensity": probabilities[chosen].clip(max=1),
        "guarded": policy.choice.guarded(days),
        "use_lift": heads[chosen][:, 0],
        "cost_lift": heads[chosen][:, 1],
    }
    return pa.table(columns, metadata={"format": "bidray-gain-table", "version": str(FORMAT_VERSION)})


def write_table(table: pa.Table, file: Location) -> int:
    """Returns how many ids got an apostrophe in front, which in a CSV file keeps a spreadsheet from running them."""
    with file.writing() as stream:
        if not file.name.lower().endswith(".csv"):
            pq.write_table(table, stream, compression="zstd")
            return 0
        names = pc.replace_substring_regex(table["campaign"], _FORMULA, r"'\1")
        csv.write_csv(table.set_column(0, "campaign", names), stream)
    return pc.sum(pc.not_equal(names, table["campaign"])).as_py()
