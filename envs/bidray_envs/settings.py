"""Typed settings, layered as defaults < file < `key=value`."""

import re
import reprlib
from collections.abc import Hashable, Iterable, Mapping
from os import PathLike
from typing import Any, Self, override

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError

from bidray_envs.errors import BidrayError, brief, unknown
from bidray_envs.limits import MAX_CONFIG_BYTES, MAX_CONFIG_DEPTH
from bidray_envs.storage import Location

Config = str | PathLike[str] | Mapping[str, Any] | None


class Settings(BaseModel):
    """Base of every group of settings: frozen, finite and closed to unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @classmethod
    def parse(cls, *layers: Mapping[str, Any]) -> Self:
        """Validate the layers, later ones winning; a mistake raises a one-line `BidrayError`."""
        values = {str(key): value for layer in layers for key, value in layer.items()}
        for key in values:
            if key not in cls.model_fields:
                raise unknown("setting", key, cls.model_fields)
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            cause = first["msg"].removeprefix("Value error, ")
            key = brief(".".join(map(str, first["loc"])))
            given = "" if first["type"] == "missing" else f"={_shown(first['input'])}"
            raise BidrayError(f"bad setting {key}{given}: {cause}" if key else f"bad settings: {cause}") from None


def _shown(value: Any) -> str:
    try:
        return reprlib.repr(value)[:60]
    except ValueError:  # an integer too long to print
        return "..."


class _Loader(yaml.CSafeLoader):
    """Rejects a repeated key, and reads 5e6 as a number, which YAML 1.1 takes for text."""

    @override
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        mapping = super().construct_mapping(node, deep)
        first_lines: dict[Hashable, int] = {}
        for key_node, _ in node.value:
            key, line = self.construct_object(key_node), key_node.start_mark.line + 1
            if key in first_lines:
                raise ValueError(f"the key {key!r} on line {line} repeats that on line {first_lines[key]}; keep one")
            first_lines[key] = line
        return mapping


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), "+-0123456789")


def load_yaml(text: str | bytes, origin: str) -> Any:
    """Parse YAML within the limits. Aliases are refused because they can expand without bound."""
    _check_size(len(text), origin)
    try:
        depth = 0
        for event in yaml.parse(text, _Loader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_CONFIG_DEPTH:
                raise BidrayError(f"{origin} nests deeper than the limit of {MAX_CONFIG_DEPTH} levels")
            if isinstance(event, yaml.AliasEvent):
                raise BidrayError(f"{origin} uses the YAML alias *{brief(event.anchor)}; write the value out")
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # the rest come from impossible scalars
        raise BidrayError(f"{origin} is not valid YAML: {brief(error)}") from None


def _check_size(size: int, origin: str) -> None:
    if size > MAX_CONFIG_BYTES:
        raise BidrayError(f"{origin} is larger than the limit of {MAX_CONFIG_BYTES:,} bytes for settings")


def read_config(path: str | PathLike[str] | None) -> dict[str, Any]:
    """The mapping in a YAML or JSON file; empty for no file."""
    if path is None:
        return {}
    file = Location.of(path)
    _check_size(file.size(), str(file))
    values = load_yaml(file.read_bytes(), str(file))
    if values is None:
        return {}
    if not isinstance(values, dict):
        raise BidrayError(f"{file} must hold lines of the form `key: value`")
    return values


def layered(config: Config, settings: Mapping[str, Any]) -> dict[str, Any]:
    """`settings` over `config`, which is a file or a mapping."""
    return {**(config if isinstance(config, Mapping) else read_config(config)), **settings}


def parse_overrides(pairs: Iterable[str]) -> dict[str, Any]:
    """Turn `key=value` words into a mapping; values are YAML."""
    values = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals or not key:
            raise BidrayError(f"expected key=value, got {pair!r}")
        if key in values:
            raise BidrayError(f"the setting {brief(key)} is given more than once; keep one {brief(key)}=VALUE")
        values[key] = load_yaml(text, f"the value of {key}")
    return values
