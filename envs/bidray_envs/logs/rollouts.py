"""Trajectory files that hold several rollouts of one advertiser-day, one after the other."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from bidray_envs.episodes import Episodes
from bidray_envs.logs.identifiers import hash_name
from bidray_envs.logs.steps import MIXED_RATIO
from bidray_envs.logs.values import DuplicateRowError

_KEYS = ("day", "advertiser", "tick")
_CONTENT = ("tick", "budget", "target", "action", "reward", "expected", "state")


def sort_rollouts(records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`records`, given in file order, sorted by day, advertiser, rollout and tick; and the rollout number of each.

    A rollout that equals another is dropped. Rollouts are numbered by content, whatever their order in the files.
    """
    order = np.lexsort((records["tick"], records["advertiser"], records["day"]))
    sorted_records = records[order]
    is_same_campaign = (np.diff(sorted_records["day"]) == 0) & (np.diff(sorted_records["advertiser"]) == 0)
    is_repeat = is_same_campaign & (np.diff(sorted_records["tick"]) == 0)
    if not is_repeat.any():
        return sorted_records, np.zeros(len(records), np.int64)
    rollouts: list[np.ndarray] = []
    numbers: list[int] = []
    for start, end in pairwise([0, *np.flatnonzero(~is_same_campaign) + 1, len(records)]):
        repeats = np.flatnonzero(is_repeat[start : end - 1])
        if len(repeats):
            campaign_rollouts = _split_rollouts(records[np.sort(order[start:end])], sorted_records[start + repeats[0]])
        else:
            campaign_rollouts = [sorted_records[start:end]]
        rollouts += campaign_rollouts
        numbers += range(len(campaign_rollouts))
    return np.concatenate(rollouts), np.repeat(numbers, list(map(len, rollouts)))


def _split_rollouts(records: np.ndarray, repeated_record: np.void) -> list[np.ndarray]:
    """The distinct rollouts of one advertiser-day. Each must run from its first tick to its last, or to `done`."""
    tick, targets = records["tick"], records["target"][records["target"] > 0]
    rollouts = np.split(records, np.flatnonzero(np.diff(tick) <= 0) + 1)
    is_complete = all(
        rollout["tick"][0] == tick.min() and (rollout["tick"][-1] == tick.max() or rollout["done"][-1] == 1)
        for rollout in rollouts
    )
    is_mixed = len(targets) and targets.max() >= MIXED_RATIO * targets.min()
    if is_mixed or not is_complete:
        advice = "give each tick once, or write each rollout of an advertiser's day whole and in tick order"
        raise DuplicateRowError(advice, **{name: repeated_record[name] for name in _KEYS})
    by_content = {
        b"".join(rollout[name].astype(np.float32).tobytes() for name in _CONTENT): rollout for rollout in rollouts
    }
    return [by_content[content] for content in sorted(by_content)]


def rename_rollouts(episodes: Episodes, numbers: np.ndarray, advertiser_names: dict[int, str]) -> Episodes:
    """Give each rollout after the first an advertiser id of its own, and add its name to `advertiser_names`."""
    if not numbers.any():
        return episodes
    advertiser = episodes.advertiser.copy()
    for index in np.flatnonzero(numbers):
        original = int(advertiser[index])
        name = f"{advertiser_names.get(original, original)} (rollout {numbers[index] + 1})"
        advertiser[index] = code = hash_name(name)
        advertiser_names[code] = name
    return replace(episodes, advertiser=advertiser)[np.lexsort((advertiser, episodes.day))]
