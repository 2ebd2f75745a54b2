"""The AlgorithmConfig that every algorithm shares."""

from ipaddress import ip_address
from typing import Any, Self
from unittest.mock import patch

import ray
from gymnasium.spaces import Box
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from bidray_algos.model import Source, TrainSettings
from bidray_algos.registry import find_algorithm
from bidray_algos.rllib.learner import OfflineLearner, OfflineModule
from bidray_envs.errors import BidrayError, unknown


class OfflineConfig(AlgorithmConfig):
    """RLlib's keys, of which `seed` and those of `learners()` have an effect, and the ones below."""

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class=algo_class)
        self.algorithm = ""  # a registered name, or FILE.py:Class
        self.data = ""  # absolute, since trials change directory
        self.eval_data: str | None = None
        self.settings: dict[str, Any] = {}
        self.facts: dict[str, Any] | None = None  # by default, what the model's `describe` says of the data
        self.threads = 1
        self.run_seed = 0

        self._is_online = False
        self.num_env_runners = 0
        self.log_sys_usage = False
        space = Box(0, 1, (1,))  # RLlib demands spaces and never reads them
        self.environment(observation_space=space, action_space=space)
        self.torch_ddp_kwargs = {"find_unused_parameters": True}  # a preset may leave a head out of every loss

    def update_from_dict(self, config_dict: dict[str, Any]) -> Self:
        """As RLlib's, which accepts misspelt keys without a word."""
        for key in config_dict:
            if not (key.startswith("__") or hasattr(self, self._translate_special_keys(key, warn_deprecated=False))):
                if self.algorithm and key in find_algorithm(self.algorithm).settings_type.model_fields:
                    raise BidrayError(f"{key} belongs in the config's `settings` dictionary")
                raise unknown("config key", key, vars(self))
        return super().update_from_dict(config_dict)

    def validate(self) -> None:
        if self.seed is not None:  # RLlib would reseed, and make torch deterministic and slower, for the whole process
            self.run_seed, self.seed = self.seed, None
        if not self.data:
            raise BidrayError("the config has no `data`; set it to a dataset's absolute path or URI")
        self.parsed_settings()
        super().validate()

    def _validate_new_api_stack_settings(self) -> None:
        """They concern env runners and RLlib's own models, and the check logs a warning on every call."""

    def parsed_settings(self) -> TrainSettings:
        return find_algorithm(self.algorithm).settings_type.parse(self.settings)

    def open_data(self) -> Any:
        return find_algorithm(self.algorithm).open_data(self.parsed_settings(), Source(self.data, self.eval_data))

    def get_default_learner_class(self) -> type[OfflineLearner]:
        return OfflineLearner

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        spec = {"algorithm": self.algorithm, "settings": self.settings, "facts": self.facts, "seed": self.run_seed}
        return RLModuleSpec(OfflineModule, self.observation_space, self.action_space, model_config=spec)

    def build_learner_group(self, **options: Any) -> Any:
        if not (self.num_learners and ip_address(ray.util.get_node_ip_address()).is_loopback):
            return super().build_learner_group(**options)
        from bidray_algos.rllib.rendezvous import LoopbackConfig

        with patch("ray.rllib.core.learner.learner_group._get_backend_config", return_value=LoopbackConfig()):
            return super().build_learner_group(**options)
