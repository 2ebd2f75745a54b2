"""A plain multiplier policy: one number per campaign and tick, from the features.

bidray evaluate examples/multiplier.py:KeepPace --data DATASET
"""

import numpy as np

from bidray_envs.features import COLUMN


class KeepPace:
    """Bids the target, and less while the budget runs down faster than the clock."""

    def reset(self, campaigns):
        self.target = campaigns.target

    def act(self, observation):
        pace = observation[:, COLUMN["budget_left"]] / observation[:, COLUMN["time_left"]]
        return self.target * np.minimum(pace**2, 1.2)
