"""A dataset's trajectories as a Minari dataset, in the terms of `bidray/Replay-v0` with `raw=True`."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from bidray_envs.dataset import Dataset
from bidray_envs.episodes import Episodes
from bidray_envs.errors import BidrayError
from bidray_envs.extras import require
from bidray_envs.features import COLUMN, FEATURES, History, Tick
from bidray_envs.gym.base import add_step_limit, spaces
from bidray_envs.output import all_or_nothing
from bidray_envs.score import score
from bidray_envs.storage import Location

require("minari", "minari", "PIL")
import minari  # noqa: E402
from minari.data_collector import EpisodeBuffer  # noqa: E402
from minari.dataset.minari_dataset import DATASET_ID_RE  # noqa: E402
from minari.dataset.minari_storage import MinariStorage  # noqa: E402
from minari.namespace import create_namespace, list_local_namespaces  # noqa: E402


def export_minari(dataset: Dataset, out: Location, advance: Callable[[float], None]) -> dict[str, Any]:
    """Write every day, in order. `advance` is told of each advertiser-day done."""
    if not out.is_local:
        raise BidrayError(f"Minari reads local folders only, and {out} is not one; choose another --out")
    listed_id = _get_listed_id(Path(out.path))
    name = listed_id or _to_versioned_name(out.name)
    spec = None
    if dataset.manifest.has_curves and not dataset.manifest.get_replay_refusal():
        spec = replace(gymnasium.spec("bidray/Replay-v0"), kwargs={"data": str(dataset.root), "raw": True})
        spec = add_step_limit(spec, dataset.manifest.ticks)
    with all_or_nothing(out), (out / "data").stage_directory() as data_directory:
        storage = MinariStorage.new(data_directory, *spaces(raw=True), spec, "arrow")
        # Minari measures the whole folder after every episode, which takes quadratic time. Once is enough.
        measure, storage.get_size = storage.get_size, lambda: 0.0
        for episodes in dataset.scan(dataset.days):
            storage.update_episodes(_buffers(episodes))
            advance(len(episodes))
        storage.update_metadata(
            {
                "dataset_id": name,
                "minari_version": minari.__version__,
                "dataset_size": measure(),
                "description": "Ad auto-bidding: the action is the multiplier, the reward the change in expected score",
                "features": FEATURES,
                "fingerprint": dataset.fingerprint(),
                "splits": {split: dataset.split(split) for split in ("train", "validation", "test")},
            }
        )
        counts = {"episodes": storage.total_episodes, "steps": storage.total_steps}
    if listed_id and (namespace := listed_id.rpartition("/")[0]) and namespace not in list_local_namespaces():
        create_namespace(namespace)
    return {"format": "minari", "path": str(out), "dataset_id": name, **counts, "files": [{"path": str(out / "data")}]}


def _to_versioned_name(directory_name: str) -> str:
    name = re.sub(r"[^-\w]", "_", directory_name)
    return name if re.search(r".-v\d+$", name) else f"{name}-v0"


def _get_listed_id(directory: Path) -> str | None:
    """The id under which Minari lists `directory`: its path within Minari's root. None if it is outside that root."""
    root = Path(os.environ.get("MINARI_DATASETS_PATH", Path.home() / ".minari" / "datasets")).resolve()
    if root not in directory.resolve().parents:
        return None
    dataset_id = directory.resolve().relative_to(root).as_posix()
    match = DATASET_ID_RE.fullmatch(dataset_id)
    if not (match and match["version"]):  # one such directory makes `list_local_datasets` raise for all
        raise BidrayError(
            f"Minari cannot list {dataset_id!r}; within {root}, --out must have the form [NAMESPACE/]NAME-vN "
            f"in letters, digits, - and _, as in ads/{_to_versioned_name(directory.name)}"
        )
    return dataset_id


def _buffers(episodes: Episodes) -> Iterator[EpisodeBuffer]:
    """Each episode runs over its logged ticks, up to the one that ends it.

    What follows the last tick of a log that stops early is not known, so that tick gives only the final observation.
    """
    logged, following = episodes.observations(), _following(episodes)
    expected, spend = (column.cumsum(1, dtype=float) for column in (episodes.expected, episodes.spend))
    rewards = np.diff(score(expected, spend, episodes.target[:, None]), prepend=0)
    for row in range(len(episodes)):
        ticks, ended = np.flatnonzero(episodes.present[row]), episodes.terminated[row]
        kept = ticks[: ended[ticks].argmax() + 1] if ended.any() else ticks[:-1]
        if not len(kept):
            continue
        final = logged[row, ticks[len(kept)]] if len(kept) < len(ticks) else following[row, kept[-1]]
        last = np.arange(len(kept)) == len(kept) - 1
        yield EpisodeBuffer(
            options={"day": int(episodes.day[row]), "advertiser": int(episodes.advertiser[row])},
            observations=np.vstack([logged[row, kept], final]),
            actions=episodes.action[row, kept, None],
            rewards=rewards[row, kept],
            terminations=last & ended.any(),
            truncations=last & ~ended.any(),
        )


def _following(episodes: Episodes) -> np.ndarray:
    """(episodes, ticks, features): the observation after each tick, with no traffic ahead, for where a day ends.

    A log does not hold a tick's own wins, so the win rates are the last ones logged.
    """
    history, zero = History(episodes.campaigns), np.zeros(len(episodes))
    result = np.empty((len(episodes), episodes.ticks, len(FEATURES)), np.float32)
    for t in range(episodes.ticks):
        value, action = episodes.mean_value[:, t], episodes.action[:, t]
        outcome = episodes.spend[:, t], episodes.conversions[:, t], episodes.expected[:, t]
        price = np.nan_to_num(episodes.price[:, t])
        history.record(Tick(episodes.impressions[:, t], value, action, action * value, price, zero, *outcome))
        result[:, t] = history.observe(zero, zero)
    rates = [COLUMN["win_rate"], COLUMN["recent_win_rate"]]
    result[..., rates] = episodes.state[..., rates]
    return result
