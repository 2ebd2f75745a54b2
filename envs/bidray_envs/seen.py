"""Whether a model has seen a day: the one definition that training, evaluation, sweeps and reports share.

Two days are the same if they share a traffic key. A key hashes one advertiser's impression counts with its mean
predicted values, or with its mean market prices, over its first ticks. Bids, budgets and ids do not enter, so a day is
recognised in a subset of its advertisers, with other bidders and after export and import.

A day's signature is the space-separated string `label digest key...`. Models store the signatures of their days by
use, as {"train": [...], "validation": [...]}, or as one list. Older models store only the label or only the digest,
and are matched by that.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from bidray_envs.cache import Arrays, cached
from bidray_envs.dataset import Dataset, Day, summarise_days
from bidray_envs.episodes import Episodes

SeenDays = Mapping[str, Sequence[str]] | Sequence[str]  # a plain list does not record each day's use

_KEY_TICK_COUNT = 12  # Few, so that a log that ends when the budget is spent keeps its key.
_MIN_DISTINCT_VALUES = 8  # With fewer, a key could collide across days, so it takes the day number and more digits.
_COARSE_LOG_STEP, _FINE_LOG_STEP = 1e-3, 1e-4  # Both far above float32 rounding.
_KEY_BYTES = 6
_NO_KEY = 0
_VERBS = {"train": "trained", "validation": "chosen", "unknown": "trained or chosen"}


def compute_signatures(dataset: Dataset, days: Sequence[int]) -> list[str]:
    """One signature for each of `days`, in their order."""
    if not days:
        return []
    distinct_days = sorted(set(days))
    key_groups = partial(dataset.map, _compute_traffic_keys, distinct_days)
    keys = cached(["traffic-keys", dataset.fingerprint(distinct_days)], dataset.count(distinct_days), key_groups)
    return _format_signatures([dataset.records[day] for day in days], keys)


def compute_episode_signatures(episodes: Episodes) -> list[str]:
    """One signature for each day of `episodes`, which no dataset need hold."""
    return _format_signatures(summarise_days(episodes), _compute_traffic_keys(episodes))


def hash_key(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=_KEY_BYTES).digest())


def format_signature(label: str, keys: Iterable[int]) -> str:
    return " ".join([label, *(f"{key:0{2 * _KEY_BYTES}x}" for key in sorted(set(keys) - {_NO_KEY}))])


def _format_signatures(records: Sequence[Day], keys: Arrays) -> list[str]:
    keys_by_day: dict[int, list[int]] = defaultdict(list)
    for day, episode_keys in zip(keys["day"].tolist(), keys["keys"].tolist(), strict=True):
        keys_by_day[day] += episode_keys
    return [
        format_signature(f"{each.day}:{each.impressions:.0f}:{each.value:.5g} {each.digest}", keys_by_day[each.day])
        for each in records
    ]


def _compute_traffic_keys(episodes: Episodes) -> Arrays:
    """Each episode's `day`, and its `keys` by predicted value and by market price."""
    ticks = np.argsort(episodes.impressions <= 0, axis=1, kind="stable")[:, :_KEY_TICK_COUNT]
    counts, values, prices = (
        np.take_along_axis(column, ticks, 1) for column in (episodes.impressions, episodes.mean_value, episodes.price)
    )
    counts = counts.round().astype(np.int64)
    coarse_values, fine_values, coarse_prices = (
        (np.log(np.where(column > 0, column, 1), dtype=float) / step).round().astype(np.int64).tolist()
        for column, step in ((values, _COARSE_LOG_STEP), (values, _FINE_LOG_STEP), (prices, _COARSE_LOG_STEP))
    )
    keys = np.full((len(episodes), 2), _NO_KEY, np.int64)
    for row, (day, row_counts) in enumerate(zip(episodes.day.tolist(), counts.tolist(), strict=True)):
        if not row_counts[0]:
            continue
        if len(set(coarse_values[row])) >= _MIN_DISTINCT_VALUES:
            keys[row, 0] = hash_key(row_counts, coarse_values[row])
        else:
            keys[row, 0] = hash_key(day, row_counts, fine_values[row])
        if len(set(coarse_prices[row])) >= _MIN_DISTINCT_VALUES:
            keys[row, 1] = hash_key("price", day, row_counts, coarse_prices[row])
    return {"day": episodes.day, "keys": keys}


def get_seen_days(facts: Mapping[str, Any]) -> SeenDays:
    """From a model's `facts` or a policy's `about`. Older `pid-gains` models store them with their simulation."""
    return facts.get("seen") or (facts.get("simulation") or {}).get("seen", [])


def _group_by_use(seen: SeenDays) -> Mapping[str, Sequence[str]]:
    return seen if isinstance(seen, Mapping) else {"unknown": seen}


def _flatten(seen: SeenDays) -> list[str]:
    return [signature for signatures in _group_by_use(seen).values() for signature in signatures]


def match_days(seen: SeenDays, signatures: Sequence[str]) -> list[bool]:
    """Whether each of the days with these `signatures` is among `seen`."""
    # Unrelated days can share a label, so it counts only where nothing else was stored.
    stored = {token for tokens in map(str.split, _flatten(seen)) for token in tokens[1:] or tokens}
    return [not stored.isdisjoint(signature.split()) for signature in signatures]


def describe_overlap(seen: SeenDays, signatures: Sequence[str]) -> list[str]:
    """Warnings that follow a model's name, one for each use in which it has seen some of these days."""
    counts = {use: sum(match_days(stored, signatures)) for use, stored in _group_by_use(seen).items()}
    return [
        f"was {_VERBS[use]} on {count} of these {len(signatures)} days, which flatters it"
        for use, count in counts.items()
        if count
    ]


def exclude_seen_days(dataset: Dataset, days: Sequence[int], seen: SeenDays) -> list[int]:
    matches = match_days(seen, compute_signatures(dataset, days))
    return [day for day, is_seen in zip(days, matches, strict=True) if not is_seen]


def select_training_days(
    dataset: Dataset, days: Sequence[int], validation: Sequence[str], test: Sequence[str]
) -> list[int]:
    """`days` without those that have a `validation` or `test` signature, as far as that leaves a day to train on."""
    return exclude_seen_days(dataset, days, [*validation, *test]) or exclude_seen_days(dataset, days, test) or [*days]


def describe_holdout_overlap(train: Sequence[str], validation: Sequence[str], test: Sequence[str]) -> list[str]:
    """Notes for a run whose `train` days include some of its `validation` or `test` days."""
    return [
        f"the policy is trained on {count} of the {len(signatures)} {split} days, which flatters its {split} score"
        for split, signatures in (("validation", validation), ("test", test))
        if (count := sum(match_days(train, signatures)))
    ]


def merge_seen_days(own: SeenDays, inherited: SeenDays) -> SeenDays:
    """The union, in the form of `own`."""
    if not isinstance(own, Mapping):
        return list(dict.fromkeys([*own, *_flatten(inherited)]))
    by_use = _group_by_use(inherited)
    return {use: list(dict.fromkeys([*own.get(use, ()), *by_use.get(use, ())])) for use in {**own, **by_use}}


def contains_exact_days(seen: SeenDays, other: SeenDays) -> bool:
    """Whether `seen` lists every day of `other` with the same content, as far as `seen` records it."""
    stored = set(_flatten(seen))
    return all(not stored.isdisjoint([signature, *signature.split()[:2]]) for signature in _flatten(other))


def get_labels(signatures: Iterable[str]) -> list[str]:
    return [signature.partition(" ")[0] for signature in signatures]
