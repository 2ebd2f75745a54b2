"""Checks of a trained policy in logged states. Each returns warnings that follow the policy's name."""

import numpy as np
import torch

from bidray_algos.policy import Policy
from bidray_envs.episodes import Episodes
from bidray_envs.features import COLUMN

_CONSTANT_TOLERANCE = 1e-5  # relative; above float32 rounding
# Shrinks a budget scale towards 1, so that rounding does not put half the smallest training budget out of range.
_SCALE_EXPONENT = 0.999


def _get_reference_multipliers(policy: Policy, observations: np.ndarray) -> np.ndarray:
    return policy.scaler.unit(torch.tensor(observations[:, 0])).numpy().astype(float)


def check_constant_output(policy: Policy, episodes: Episodes) -> list[str]:
    """Warn if `policy` returns one multiple of the reference multiplier in every logged state of `episodes`."""
    if episodes.present.sum() < 2:
        return []
    observations = episodes.observations()
    reference, ratios = _get_reference_multipliers(policy, observations), np.zeros(0)
    policy.reset(episodes.campaigns)
    for tick in range(episodes.ticks):
        ratios = np.append(ratios, (policy.act(observations[:, tick]) / reference)[episodes.present[:, tick]])
        if not np.allclose(ratios, ratios[:1], rtol=_CONSTANT_TOLERANCE, atol=0):
            return []
    return [
        f"is constant: in all {len(ratios):,} states checked it bids like fixed:{ratios[0]:.3g}; "
        "train it with a lower learning_rate or more updates"
    ]


def check_training_range(policy: Policy, episodes: Episodes, budget_scale: float) -> list[str]:
    """Warn of the episodes that serving's range check flags in at least half of their logged ticks."""
    from bidray_algos.serving.familiar import Familiar

    observations = episodes.observations()
    observations[..., COLUMN["budget"]] *= budget_scale**_SCALE_EXPONENT
    training_range, reference = Familiar(policy.scaler), _get_reference_multipliers(policy, observations)
    flags = [training_range.check(observations[:, tick], reference, tick)[0] for tick in range(episodes.ticks)]
    is_flagged = np.stack(flags, axis=1) & episodes.present
    rows = np.flatnonzero(2 * is_flagged.sum(1) >= episodes.present.sum(1))
    if not len(rows):
        return []
    example = rows[:1]
    flagged_ticks = np.flatnonzero(is_flagged[example[0]])
    tick = flagged_ticks[len(flagged_ticks) // 2]
    notes = training_range.check(observations[example, tick], reference[example], tick)[1]
    causes = "; ".join(note.partition(": ")[2] for note in notes.values())
    budget = "" if budget_scale == 1 else f" at {budget_scale:.0%} budget"
    return [
        f"is far outside its training range{budget} in {len(rows):,} of {len(episodes):,} advertiser-days checked "
        f"(for one of them: {causes})"
    ]
