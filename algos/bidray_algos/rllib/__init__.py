"""One set of RLlib adapters for every `Model`."""

from bidray_algos.rllib.algorithm import LearnerLost, OfflineAlgorithm, algorithm_class
from bidray_algos.rllib.config import OfflineConfig

__all__ = ["LearnerLost", "OfflineAlgorithm", "OfflineConfig", "algorithm_class"]
