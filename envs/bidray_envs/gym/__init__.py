"""Gymnasium environments. Importing this registers `bidray/Replay-v0` and `bidray/Market-v0`.

`import bidray` must register them, and every command runs it, but importing Gymnasium would more than double the time
of `bidray --help`. Gymnasium loads no plugins, so if it is not imported yet, a finder registers them when it is.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

ENVIRONMENTS = {"bidray/Replay-v0": "replay:Replay", "bidray/Market-v0": "market:Market"}


def _register(gymnasium: ModuleType) -> None:
    for name, home in ENVIRONMENTS.items():
        gymnasium.register(name, f"{__name__}.{home}Env", vector_entry_point=f"{__name__}.{home}VectorEnv")


class _AfterGymnasium:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "gymnasium" else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                _register(module)
                sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


if "gymnasium" in sys.modules:
    _register(sys.modules["gymnasium"])
else:
    sys.meta_path.insert(0, _AfterGymnasium())
