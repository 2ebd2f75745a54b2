"""The score of a campaign: conversions, marked down when their cost exceeds the target."""

from typing import Any

DEFAULT_EXPONENT = 2.0


def score(conversions: Any, spend: Any, target: Any, exponent: float = DEFAULT_EXPONENT) -> Any:
    """conversions x min(1, (target / realised CPA) ** exponent). A target of 0 means none, and no penalty.

    Written with operators alone, so that it serves floats, NumPy, torch and numba alike.
    """
    allowed = target * conversions
    over = 1.0 * ((spend > allowed) & (target > 0))
    # Where the campaign is within target the ratio is 1 / 1, which keeps values and gradients finite at zero spend.
    return conversions * ((over * allowed + (1 - over)) / (over * spend + (1 - over))) ** exponent
