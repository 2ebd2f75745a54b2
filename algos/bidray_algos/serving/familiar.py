"""Whether a campaign is like those that a policy was trained on."""

import numpy as np

from bidray_algos.scaler import Scaler
from bidray_envs.features import COLUMN

MARGIN = 2.0  # far outside is beyond the training range by this factor
# The scaler's inputs that tell one campaign or market from another, whatever the policy did.
_WATCHED = {
    "budget": "budget / target",
    "value_level": "mean value",
    "traffic": "traffic / usual traffic",
    "price": "price / (target x value)",
}


class Familiar:
    def __init__(self, scaler: Scaler) -> None:
        seen = dict(zip(scaler.names, scaler.seen.T.numpy().astype(float), strict=True))
        self.has_prices = bool(seen["price"].any())
        self.ranges = {title: np.exp(seen[name]).tolist() for name, title in _WATCHED.items()}
        self._low, self._high = np.array(list(self.ranges.values())).T[..., None]
        self._has_target, self._usual = seen["has_target"], scaler.traffic[:, 0].numpy()

    def check(self, observation: np.ndarray, unit: np.ndarray, tick: int) -> tuple[np.ndarray, dict[str, str]]:
        """Which campaigns are far outside the training data, and a sentence for each way in which some are."""
        raw = {name: observation[:, COLUMN[name]] for name in ("budget", "value_now", "impressions_now", "price")}
        raw["price"] = raw["price"] * self.has_prices
        above = np.array(list(raw.values()))
        usual = np.full_like(unit, self._usual[tick])
        below = np.array([unit, np.ones_like(unit), usual, unit * observation[:, COLUMN["value"]]])
        far = (above * below > 0) & ((above * MARGIN < below * self._low) | (above > MARGIN * below * self._high))
        capped = observation[:, COLUMN["target"]] > 0
        other_kind = (capped < self._has_target[0]) | (capped > self._has_target[1])
        unfamiliar, notes = far.any(0) | other_kind, {}
        if unfamiliar.any():
            for rows, top, bottom, (title, (low, high)) in zip(far, above, below, self.ranges.items(), strict=True):
                if rows.any():
                    ratio = top[rows][0] / bottom[rows][0]
                    notes[title] = f"{whose(rows)}: {title} is {ratio:.3g}, and training saw {low:.3g} to {high:.3g}"
            if other_kind.any():
                trained = "had a target" if self._has_target[0] else "had no target"
                notes["target"] = f"{whose(other_kind)}: unlike this one, every campaign in training {trained}"
        return unfamiliar, notes


def whose(rows: np.ndarray) -> str:
    """The campaigns that a note is about."""
    if len(rows) == 1:
        return "the campaign"
    return f"campaign {rows.argmax()}" + (f" (and {rows.sum() - 1:,} more)" if rows.sum() > 1 else "")
