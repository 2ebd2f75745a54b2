"""A module's weights as a safetensors file with a checksum. Reading one runs and unpickles nothing."""

from collections.abc import Callable

import safetensors.torch
import torch
from safetensors import SafetensorError

from bidray_algos.weights_checksum import PLACEHOLDER_METADATA, insert_checksum, read_verified_weights
from bidray_envs.errors import damaged
from bidray_envs.storage import Location


def serialize_weights(module: torch.nn.Module) -> bytes:
    weights = {name: tensor.cpu().contiguous().clone() for name, tensor in module.state_dict().items()}
    return insert_checksum(safetensors.torch.save(weights, PLACEHOLDER_METADATA))


def save_weights(module: torch.nn.Module, file: Location) -> None:
    file.write_bytes(serialize_weights(module))


def read_state_dict(file: Location, fallback_checksum: str | None = None) -> dict[str, torch.Tensor]:
    try:
        return safetensors.torch.load(read_verified_weights(file, fallback_checksum))
    except SafetensorError as error:
        raise damaged(str(file), error) from None


def load_weights[Module: torch.nn.Module](build: Callable[[], Module], file: Location) -> Module:
    """The module that `build` makes from a stored description, frozen, with the weights in `file`."""
    weights, subject = read_state_dict(file), f"the model in {file.parent}"
    try:
        with torch.device("meta"):  # sizes in a corrupt description then cost no memory
            module = build()
        module.load_state_dict(weights, assign=True)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise damaged(subject, error) from None
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise damaged(subject, "its weights are not finite")
    return module.eval().requires_grad_(False)
