"""`bidray mechanism evaluate`: every mechanism meets the same requests, so ratios between them are paired."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from pydantic import Field

from bidray import console
from bidray.mechanisms.loading import BUILT_IN, PRICINGS, Saved, open_saved
from bidray.runs import Where
from bidray_envs.dataset import Dataset
from bidray_envs.errors import BidrayError
from bidray_envs.intervals import ratio_interval
from bidray_envs.mechanisms import metrics
from bidray_envs.mechanisms.auction import Mechanism, Outcome, Requests
from bidray_envs.mechanisms.draw import AuctionSettings, draw_requests, training_days
from bidray_envs.mechanisms.optimal import FACE_VALUE, Enumerated, Prior
from bidray_envs.mechanisms.ranked import Ranked, Ugsp
from bidray_envs.seen import SeenDays, compute_signatures, describe_overlap
from bidray_envs.settings import Config, layered

RANK_METRICS = "monotonicity", "payment_error"
Measures = dict[str, Any]  # of one mechanism: arrays of sums by day, and single figures


class EvaluationSettings(AuctionSettings):
    probes: int = Field(5_000, ge=1)
    """Requests on which i-SIC, monotonicity and the payment error are measured; at least one a day."""
    regret_probes: int = Field(500, ge=0)
    """Requests on which every ad tries 25 misreports; at least one a day, or 0 to leave regret out."""


@dataclass(frozen=True)
class Bench:
    """The requests of some days."""

    dataset: Dataset
    days: list[int]
    settings: EvaluationSettings

    @cached_property
    def requests(self) -> Requests:
        return draw_requests(self.dataset, self.days, self.settings)

    @cached_property
    def gsp(self) -> Measures:
        metrics.baseline(self.requests)
        return self.earnings(Ugsp().run(self.requests))

    def describe_overlaps(self, seen_by_name: Mapping[str, SeenDays]) -> list[str]:
        signatures = compute_signatures(self.dataset, self.days)
        return [f"{name} {text}" for name, seen in seen_by_name.items() for text in describe_overlap(seen, signatures)]

    def built_in(self, name: Any) -> Mechanism:
        if name in PRICINGS:
            return Ugsp(pricing=name)
        if name == "page-vcg":
            return Enumerated(FACE_VALUE)
        return Enumerated(Prior.fit(draw_requests(self.dataset, training_days(self.dataset), self.settings)))

    def by_day(self, values: np.ndarray) -> np.ndarray:
        """Each day's mean per request. Every day has as many requests, and as many probes, as any other."""
        return values.reshape(len(self.days), len(values) // len(self.days), -1).sum(2).mean(1)

    def earnings(self, outcome: Outcome) -> Measures:
        found = {name: self.by_day(parts) for name, parts in metrics.tally(self.requests, outcome).items()}
        return found | {"by_advertiser": metrics.utilities(self.requests, outcome)}

    def probes(self, count: int) -> Requests:
        each = min(max(count // len(self.days), 1), self.settings.requests)
        return self.requests[np.arange(len(self.requests)) % self.settings.requests < each]

    def measure(self, mechanism: Mechanism) -> Measures:
        outcome, probes = mechanism.run(self.requests), self.probes(self.settings.probes)
        found = self.earnings(outcome) | {"above_bid": metrics.above_bid(self.requests, outcome)}
        found["isic"], found["isic_scale"] = map(self.by_day, metrics.isic(mechanism, probes))
        if self.settings.regret_probes:
            probed = metrics.incentives(mechanism, self.probes(self.settings.regret_probes))
            found["regret"] = self.by_day(probed["regret"])
            found["truthful_rpm"] = found["rpm"] - self.by_day(probed["overcharge"])
        if isinstance(mechanism, Ranked):
            found["monotonicity"] = metrics.monotonicity(mechanism, probes)
            found["payment_error"] = metrics.payment_error(mechanism, probes)
        return found

    def row(self, runs: Sequence[Measures], optimal: Measures | None = None) -> dict[str, Any]:
        """One table row for runs that differ only in seed. `intervals` holds the 95% interval of each mean."""
        stacked = {name: np.array([run[name] for run in runs]) for name in runs[0]}
        earned, days = (*metrics.METRICS, "utility"), np.ones(len(self.days))
        ratios = {name: (stacked[name], days) for name in earned}
        ratios |= {f"{name}_over_gsp": (stacked[name], self.gsp[name]) for name in earned}
        ratios["isic"] = stacked["isic"], stacked["isic_scale"].mean(0)
        if "regret" in stacked:
            ratios["regret"] = stacked["regret"], days
            ratios["regret_share"] = stacked["regret"], stacked["rpm"].mean(0)
            ratios["truthful_rpm"] = stacked["truthful_rpm"], days
        if optimal:
            revenues = [name for name in ("rpm", "truthful_rpm") if name in stacked]
            ratios |= {f"{name}_over_optimal": (stacked[name], optimal["rpm"]) for name in revenues}
        estimates = {name: ratio_interval(*pair) for name, pair in ratios.items()}
        before = self.gsp["by_advertiser"]
        kept = stacked["by_advertiser"].mean(0)[before > 0] / before[before > 0]
        return {
            "seeds": len(runs),
            **{name: mean for name, (mean, _) in estimates.items()},
            **{name: float(stacked[name].mean()) if name in stacked else None for name in RANK_METRICS},
            "above_bid": int(stacked["above_bid"].sum()),
            "least_utility_over_gsp": float(kept.min()) if len(kept) else None,
            "intervals": {name: interval for name, (_, interval) in estimates.items()},
        }


def evaluate(
    mechanisms: Where | Sequence[Where],
    data: Where,
    *,
    split: str = "test",
    config: Config = None,
    **settings: Any,
) -> dict[str, Any]:
    """Judge built-in mechanisms and folders on the days of `split`. Runs that differ only in seed form one row.

    Requests are drawn as they were for the saved mechanisms, unless `config` or `settings` say otherwise.
    """
    names = list(dict.fromkeys(map(str, mechanisms if isinstance(mechanisms, list | tuple) else [mechanisms])))
    if not names:
        raise BidrayError(f"name a folder to judge, or one of {', '.join(BUILT_IN)}")
    saved = {name: open_saved(name) for name in names if name not in BUILT_IN}
    given = layered(config, settings)
    dataset = Dataset.open(data)
    bench = Bench(dataset, dataset.split(split), EvaluationSettings.parse(_shared(saved, given), given))
    seen_days = {name: one.seen for name, one in saved.items()}
    if "optimal" in names:  # Its prior is fitted on the training days.
        seen_days["optimal"] = {"train": compute_signatures(dataset, training_days(dataset))}
    notes = bench.describe_overlaps(seen_days)
    notes += [dataset.split_note] if dataset.split_note else []
    for note in notes:
        console.note(note)

    groups: dict[str, list[str]] = {}
    measured = {}
    with console.progress("judging mechanisms", len(names)) as advance:
        for name in names:
            one = saved.get(name)
            group_key = json.dumps([one.kind, one.settings, one.data, one.lineage]) if one else name
            groups.setdefault(group_key, []).append(name)
            measured[name] = bench.measure(one.mechanism if one else bench.built_in(name))
            advance(1)
    results = [
        {"mechanism": group[0], "kind": saved[group[0]].kind if group[0] in saved else group[0], "paths": group}
        | bench.row([measured[name] for name in group], measured.get("optimal"))
        for group in groups.values()
    ]
    described = {"data": str(dataset.root), "split": split, "days": bench.days, "settings": bench.settings.model_dump()}
    return {"kind": "mechanisms", **described, "notes": notes, "results": results}


def _shared(saved: Mapping[str, Saved], given: Mapping[str, Any]) -> dict[str, Any]:
    shared: dict[str, Any] = {}
    for name, one in saved.items():
        for key, value in one.auction.items():
            if key not in given and shared.setdefault(key, value) != value:
                raise BidrayError(
                    f"{name} was made with {key}={value} and another mechanism with {key}={shared[key]}; "
                    f"judge them apart, or choose with {key}=VALUE"
                )
    return shared
