"""An exploration log on disk: `pacing.json`, and `days.parquet` with one row per campaign and day."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel, ValidationError

from bidray_envs.dataset import SPLITS
from bidray_envs.errors import BidrayError, damaged, unknown
from bidray_envs.formats import PACING_LOG
from bidray_envs.pacing.campaigns import CampaignSettings, Controller
from bidray_envs.pacing.state import ACTIONS, PAST, Days, take
from bidray_envs.seen import format_signature, hash_key
from bidray_envs.storage import Location

TABLE = "days.parquet"
WHOLE = ("campaign", "day", "days_left", "action")  # the action is -1 where none was logged
# NaN stands for what a log does not say: the outcome of a day that is still to come, a propensity, a control, a bid.
AMOUNTS = ("budget", "spend", "clicks", "propensity", "control_spend", "control_clicks", "bid", "max_bid", *PAST)
SIGNATURE_ROW_COUNT = 256  # An imported day's signature has the keys of at most this many campaigns.


class Simulation(BaseModel):
    """What an A/B test needs to meet the same kind of campaigns again."""

    campaigns: CampaignSettings
    controller: Controller
    seen: list[str] = []  # in logs without `signatures`: the digests of the market's training and validation days


class LogManifest(BaseModel):
    step: float
    splits: dict[str, list[int]]
    simulation: Simulation | None = None
    signatures: dict[int, str] = {}  # of the market days behind a simulated log: see `bidray_envs.seen`


@dataclass(frozen=True)
class Log:
    root: Location
    manifest: LogManifest
    days: Days
    names: np.ndarray  # of the campaigns, by number

    @staticmethod
    def write(root: Location, manifest: LogManifest, days: Days, names: Sequence[str]) -> Log:
        columns = {name: days[name].astype(np.int64) for name in WHOLE} | {name: days[name] for name in AMOUNTS}
        columns["campaign"] = pa.array(names, pa.string()).take(days["campaign"])
        with (root / TABLE).writing() as stream:
            pq.write_table(
                pa.table(columns), stream, compression="zstd", use_dictionary=list(WHOLE), write_page_checksum=True
            )
        PACING_LOG.write(root, manifest.model_dump(mode="json"))
        return Log.open(root)

    @staticmethod
    def open(path: str | PathLike[str] | Location) -> Log:
        root = Location.of(path)
        if not PACING_LOG.is_in(root):
            raise BidrayError(f"there is no pacing log at {root}; make one with `bidray pacing explore` or `import`")
        try:
            manifest = LogManifest.model_validate(PACING_LOG.read(root))
            with (root / TABLE).open() as stream:
                table = pq.ParquetFile(stream, page_checksum_verification=True).read(use_threads=False)
            campaign = table["campaign"].combine_chunks().dictionary_encode()
            days = {name: table[name].to_numpy() for name in (*WHOLE[1:], *AMOUNTS)}
        except (ValidationError, pa.ArrowException, OSError, KeyError) as error:
            raise damaged(f"the pacing log at {root}", error) from None
        days["campaign"] = campaign.indices.to_numpy().astype(np.int64)
        return Log(root, manifest, days, campaign.dictionary.to_numpy(zero_copy_only=False))

    @property
    def has_bids(self) -> bool:
        return bool(np.isfinite(self.days["bid"]).any())

    def split(self, name: str) -> list[int]:
        if name not in SPLITS:
            raise unknown("split", name, SPLITS)
        splits = self.manifest.splits
        return sorted({day for days in splits.values() for day in days}) if name == "all" else splits[name]

    def explored(self, days: Sequence[int]) -> Days:
        """The rows of these days that have a propensity and an outcome."""
        rows = np.isin(self.days["day"], days) & usable(self.days)
        if not rows.any():
            raise BidrayError(f"{self.root} has no row with a propensity and an outcome on the days asked for")
        return take(self.days, rows)

    def compute_signatures(self, days: Sequence[int]) -> list[str]:
        """One `bidray_envs.seen` signature for each of `days`: the market day's, or one from the imported rows."""
        if not (simulation := self.manifest.simulation):
            return self._hash_rows(days)
        digests = dict(zip([*self.split("train"), *self.split("validation")], simulation.seen, strict=False))
        return [self.manifest.signatures.get(day) or digests.get(day, "") for day in days]

    def _hash_rows(self, days: Sequence[int]) -> list[str]:
        """Campaigns are sampled by the hash of their id, so that a log and a subset of it sample the same ones."""
        rows = np.flatnonzero(self.days["spend"] > 0)
        campaign_keys = np.array([hash_key(name) for name in self.names.tolist()])[self.days["campaign"][rows]]
        order = np.lexsort((campaign_keys, self.days["day"][rows]))
        rows, campaign_keys = rows[order], campaign_keys[order]
        starts, ends = (np.searchsorted(self.days["day"][rows], days, side) for side in ("left", "right"))
        signatures = []
        for day, start, end in zip(days, starts, ends, strict=True):
            sample = slice(start, min(end, start + SIGNATURE_ROW_COUNT))
            columns = campaign_keys[sample], self.days["spend"][rows[sample]], self.days["clicks"][rows[sample]]
            keys = [hash_key(day, *row) for row in zip(*(column.tolist() for column in columns), strict=True)]
            signatures.append(format_signature(str(day), keys) if keys else "")
        return signatures

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for name in (*WHOLE, *AMOUNTS):
            digest.update(np.nan_to_num(self.days[name], nan=-1.0).data)
        return digest.hexdigest()

    def summary(self) -> dict[str, Any]:
        days, explored, simulation = self.days, usable(self.days), self.manifest.simulation
        return {
            "kind": "pacing-log",
            "path": str(self.root),
            "origin": "simulated" if simulation else "imported",
            "campaigns": len(self.names),
            "rows": len(explored),
            "explored": int(explored.sum()),
            "controlled": int(np.isfinite(days["control_spend"]).sum()),
            "actions": np.bincount(days["action"][explored], minlength=ACTIONS).tolist(),
            "days": {name: len(split) for name, split in self.manifest.splits.items()},
            "step": self.manifest.step,
            "controller": simulation and simulation.controller._asdict(),
            "fingerprint": self.fingerprint(),
        }


def usable(days: Days) -> np.ndarray:
    return np.isfinite(days["propensity"]) & np.isfinite(days["spend"]) & (days["budget"] > 0)
