"""New instances of a user's policy, whichever way it was given."""

import gc
import inspect
from annotationlib import Format
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from functools import cached_property, partial
from inspect import Parameter
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from bidray_envs.errors import BidrayError, brief
from bidray_envs.plugins import Plugin, absolute_plugin, report_user_errors

DEFAULT_CAMPAIGN = {"budget": 100.0, "cpa": 2.0, "category": 1}  # the defaults of AuctionNet's base class


def has_policy_method(value: object) -> bool:
    return any(callable(getattr(value, method, None)) for method in ("bidding", "act"))


class PolicyFactory:
    """`source` is an instance, a class or other callable that returns one, or the `FILE.py:name` of any of these."""

    def __init__(self, source: Any) -> None:
        self.plugin_name = absolute_plugin(source) if isinstance(source, str) else None
        self.name = source if self.plugin_name else _describe(source)
        self._source = None if self.plugin_name else source

    def __getstate__(self) -> dict[str, Any]:
        """Another process cannot import a plugin's modules by name, so it loads the file itself on first use."""
        return {key: vars(self)[key] for key in ("plugin_name", "name", "_source")}

    @cached_property
    def _plugin(self) -> Plugin | None:
        return Plugin(self.plugin_name) if self.plugin_name else None

    @property
    def value(self) -> Any:
        return self._plugin.value if self._plugin else self._source

    @property
    def is_instance(self) -> bool:
        return not isinstance(self.value, type) and (has_policy_method(self.value) or not callable(self.value))

    @contextmanager
    def running(self, failure: str) -> Iterator[None]:
        """Run the policy's code with its own modules. `failure` follows its name in the message of any error."""
        scope = self._plugin.scope.activate() if self._plugin else nullcontext()
        with report_user_errors(f"{self.name} {failure}"), scope:
            yield

    def create(self, **campaign: float) -> Any:
        """Call the constructor with those of `campaign`'s entries that it takes, or copy the instance."""
        arguments = self._plugin.arguments if self._plugin else {}
        with self.running("could not be built"):
            if self.is_instance:
                if arguments:
                    raise BidrayError("it names an instance, which takes no arguments")
                return self._copy()
            if conflicts := sorted(arguments.keys() & campaign.keys()):
                raise BidrayError(f"{conflicts[0]} comes from each campaign in the dataset; remove the argument")
            return self._construct(campaign, deepcopy(arguments))

    def _construct(self, campaign: dict[str, Any], arguments: dict[str, Any]) -> Any:
        """A constructor with `**kwargs` may pass them to one that takes only some, which no signature shows."""
        parameters = inspect.signature(self.value, annotation_format=Format.FORWARDREF).parameters
        named = {key: value for key, value in campaign.items() if key in parameters}
        if "name" in parameters and parameters["name"].default is Parameter.empty:  # AuctionNet's fourth argument
            named["name"] = self.name
        has_kwargs = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters.values())
        forwarded = {key: value for key, value in campaign.items() if has_kwargs and key not in named}
        while True:
            try:
                return self.value(**named | forwarded | arguments)
            except TypeError as error:
                if not (forwarded and "argument" in str(error)):
                    raise
                rejected = [key for key in forwarded if repr(key) in str(error)] or list(forwarded)
                forwarded = {key: value for key, value in forwarded.items() if key not in rejected}

    def probe(self) -> Any:
        """A class or instance that has the policy's methods. Only a factory function is called for it."""
        target = self.value
        while isinstance(target, partial):
            target = target.func
        return target if self.is_instance or isinstance(target, type) else self.create(**DEFAULT_CAMPAIGN)

    def _copy(self) -> Any:
        memo = dict(self._shared_members)
        try:
            return deepcopy(self.value, memo)
        except Exception as error:
            raise BidrayError(f"copying it failed ({brief(error)}); pass a function that builds it") from error

    @cached_property
    def _shared_members(self) -> dict[int, Any]:
        """A `deepcopy` memo of the members that cannot be copied, such as locks, open files and native sessions."""
        shared, visited, pending = {}, set(), [self.value]
        while pending:
            member = pending.pop()
            if id(member) in visited or isinstance(member, type | FunctionType | BuiltinFunctionType):
                continue
            visited.add(id(member))
            if isinstance(member, ModuleType) or not _is_reducible(member):
                shared[id(member)] = member
            elif not hasattr(type(member), "__deepcopy__"):
                pending += gc.get_referents(member)
        return shared


def _is_reducible(value: object) -> bool:
    if hasattr(type(value), "__deepcopy__") or inspect.isgenerator(value):  # sharing a generator would share state
        return True
    try:
        value.__reduce_ex__(4)
    except Exception:
        return False
    return True


def _describe(source: Any) -> str:
    if isinstance(source, partial):
        scalars = [f"{key}={value}" for key, value in source.keywords.items() if isinstance(value, int | float | str)]
        return " ".join([_describe(source.func), *scalars])
    return getattr(source, "__name__", type(source).__name__)
