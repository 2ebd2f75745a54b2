"""What qualifies a policy's score: days that it has seen, states outside its training range, a constant output."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, cast

from bidray.results import Row
from bidray_envs import seen
from bidray_envs.bidders import Bidder, Fixed, OnlineLp, Pid
from bidray_envs.episodes import Episodes

if TYPE_CHECKING:
    from bidray_algos.policy import Policy


@dataclass
class EvaluatedDays:
    """The days behind some scores. Signatures and episodes are loaded only if a policy needs them."""

    days: Sequence[int]
    forecast_days: Sequence[int]  # those of the same dataset that baselines fitted their forecast on
    compute_signatures: Callable[[], list[str]]
    load_sample: Callable[[], Episodes]

    @cached_property
    def _signatures(self) -> list[str]:
        return self.compute_signatures()

    @cached_property
    def _sample(self) -> Episodes:
        return self.load_sample()

    def add_warnings(self, rows: Sequence[Row], bidder: Bidder | None) -> None:
        """Set `overlap` and `warnings` in the `rows` of `bidder`, which has one for each budget."""
        for row in rows:
            row |= {"overlap": 0, "warnings": []}
        if isinstance(bidder, Pid | OnlineLp | Fixed):
            self._add_forecast_warnings(rows, bidder)
        elif hasattr(bidder, "scaler") and hasattr(bidder, "about"):  # Importing `Policy` would load torch.
            network = getattr(bidder, "network", bidder)  # of a policy from `load_policy`
            self._add_policy_warnings(rows, cast("Policy", network))

    def _add_forecast_warnings(self, rows: Sequence[Row], bidder: Bidder) -> None:
        overlap = len(set(self.forecast_days).intersection(self.days))
        # `Fixed` reads its forecast only for campaigns without a target.
        if not overlap or (isinstance(bidder, Fixed) and (self._sample.target > 0).all()):
            return
        warning = (
            f"has its forecast fitted on {overlap} of these {len(self.days)} days, which flatters it; "
            f"no training day precedes day {min(self.days)}"
        )
        for row in rows:
            row |= {"overlap": overlap, "warnings": [warning]}

    def _add_policy_warnings(self, rows: Sequence[Row], policy: Policy) -> None:
        from bidray_algos.policy_checks import check_constant_output, check_training_range

        seen_days = seen.get_seen_days(policy.about)
        overlap = sum(seen.match_days(seen_days, self._signatures))
        warnings = [*check_constant_output(policy, self._sample), *seen.describe_overlap(seen_days, self._signatures)]
        for row in rows:
            range_warnings = check_training_range(policy, self._sample, row["budget"])
            row |= {"overlap": overlap, "warnings": [*range_warnings, *warnings]}
