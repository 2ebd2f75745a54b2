"""A `Model` as an RLModule, and a Learner that draws its own batches from memory-mapped data."""

import logging
from typing import Any

import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.learner.learner import Learner
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.core.rl_module.torch import TorchRLModule

from bidray_algos.model import Batch, Losses
from bidray_algos.registry import find_algorithm
from bidray_algos.update import Diverged, Updater, build_model, total_loss

# Every RLModule triggers this warning about an argument that RLlib passes to itself.
logging.getLogger("ray._common.deprecation").addFilter(lambda line: "RLModule(config=" not in line.getMessage())


class OfflineModule(TorchRLModule):
    """`forward_train` gives the model's named losses."""

    def setup(self) -> None:
        spec: Any = self.model_config
        model_type = find_algorithm(spec["algorithm"])
        settings = model_type.settings_type.parse(spec["settings"])
        self.model = build_model(model_type, settings, spec["facts"], spec["seed"])

    def _forward_train(self, batch: Batch, **kwargs: Any) -> Losses:
        return self.model(batch)

    def _forward(self, batch: Batch, **kwargs: Any) -> Batch:
        raise NotImplementedError("this module only trains; to bid, export the policy and call bidray.load_policy")

    # RLlib's own pair would round float64 tensors to float32.
    def get_state(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {name: tensor.cpu().numpy().copy() for name, tensor in self.model.state_dict().items()}

    def set_state(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict({name: torch.tensor(array) for name, array in state.items()})


class OfflineLearner(TorchLearner):
    """Makes many updates per call: RLlib's path of one batch per call takes 1.4 times as long."""

    config: Any
    module: Any
    _device: Any
    data: Any = None

    def build(self) -> None:
        if self.config.num_learners:
            super().build()
            return
        # TorchLearner.build asks Ray for the GPU, which calls `ray.init()` with its defaults if Ray is not running.
        # The rest of it concerns DDP and RLlib's own update.
        uses_gpu = self.config.num_gpus_per_learner > 0
        self._device = torch.device("cuda", self.config.local_gpu_idx) if uses_gpu else torch.device("cpu")
        Learner.build(self)

    def configure_optimizers_for_module(self, module_id: str, config: Any = None) -> None:
        model = self.module[module_id].model
        self.updater = Updater(
            model,
            self.config.run_seed,
            self._learner_index,
            self._device,
            threads=self.config.threads,
            forward=self._shared_forward if self.config.num_learners > 1 else None,
        )
        self.register_optimizer(module_id=module_id, optimizer=self.updater.optimizer, params=list(model.parameters()))

    def compute_loss_for_module(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return total_loss(kwargs["fwd_out"], self.updater.model.loss_weights())

    def _shared_forward(self, batch: Batch) -> Losses:
        """Through the DDP wrapper. Calling the model itself would let the learners drift apart without an error."""
        return self.module[DEFAULT_MODULE_ID].forward_train(batch)

    def update(self, *args: Any, count: int = 1, **kwargs: Any) -> dict[str, Any]:
        """The mean `losses` of `count` updates, or why they `diverged`: RLlib takes an exception for a lost actor."""
        if self.data is None:
            self.data = self.config.open_data()
        try:
            return {"losses": self.updater.run(self.data, count)}
        except Diverged as error:
            return {"diverged": str(error)}

    def _get_optimizer_state(self) -> dict[str, Any]:
        return self.updater.state_dict()

    def _set_optimizer_state(self, state: dict[str, Any]) -> None:
        self.updater.load_state_dict(state)
