"""`bidray mechanism`: tune uGSP, judge auctions on held-out days, and trace Deep GSP's trade-off curve."""

from bidray.mechanisms.evaluation import evaluate
from bidray.mechanisms.loading import load
from bidray.mechanisms.tuning import frontier, tune

__all__ = ["evaluate", "frontier", "load", "tune"]
