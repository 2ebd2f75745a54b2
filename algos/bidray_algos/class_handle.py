"""A user's model class where an algorithm's name is expected, as in RLlib's config."""

import inspect
import os
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

from bidray_envs.plugins import is_plugin

if TYPE_CHECKING:
    from bidray_algos.model import Model

_LIBRARY_PACKAGES = ("abc", "builtins", "bidray_algos", "bidray_envs", "pydantic", "torch", "typing")


class ClassHandle(str):
    """A name that is unique to the class object, and that carries the class to Ray's workers when it is pickled."""

    model_type: type[Model]
    label: str  # FILE.py:Class if a module's file exports the class, and otherwise the class's name
    definition: str  # the source of the user's classes behind the model and its settings, as far as Python keeps it

    def __new__(cls, model_type: type[Model], label: str, definition: str) -> Self:
        handle = super().__new__(cls, f"{model_type.__name__}@{id(model_type):x}")
        handle.model_type, handle.label, handle.definition = model_type, label, definition
        return handle

    @classmethod
    def from_class(cls, model_type: type[Model]) -> Self:
        module, name = sys.modules.get(model_type.__module__), model_type.__name__
        file = getattr(module, "__file__", None) or ""
        # Importing the main script again would repeat whatever it does.
        is_exported = model_type.__module__ != "__main__" and getattr(module, name, None) is model_type
        label = f"{os.path.abspath(file)}:{name}" if is_exported and file.endswith(".py") else name
        bases = (*model_type.__mro__, *model_type.settings_type.__mro__)
        user_classes = [base for base in bases if base.__module__.partition(".")[0] not in _LIBRARY_PACKAGES]
        return cls(model_type, label, "\n".join(map(_get_definition, user_classes)))

    def __reduce__(self) -> tuple[Any, ...]:
        if is_plugin(self.label):  # Its module need not be on a worker's `sys.path`.
            return str, (self.label,)
        return ClassHandle, (self.model_type, self.label, self.definition)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def _get_definition(user_class: type) -> str:
    with suppress(OSError, TypeError):
        return inspect.getsource(user_class)
    definition = f"class {user_class.__name__}:\n"
    for member in vars(user_class).values():  # A notebook keeps the source of methods, but not of classes.
        with suppress(OSError, TypeError):
            definition += inspect.getsource(member)
    return definition
