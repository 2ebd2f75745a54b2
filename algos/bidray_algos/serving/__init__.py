"""A trained policy in service: from per-tick totals to bounded multipliers. Needs no Ray."""

from bidray_algos.serving.auctionnet import auctionnet_strategy
from bidray_algos.serving.guard import Limits
from bidray_algos.serving.served import Day, Decision, ServedPolicy, load_policy

__all__ = ["Day", "Decision", "Limits", "ServedPolicy", "auctionnet_strategy", "load_policy"]
