"""Checks the structure of stored JSON. Importing pydantic for it would slow `inspect`.

| A schema           | accepts                                              |
| ------------------ | ---------------------------------------------------- |
| `{key: schema}`    | an object that has these keys, and any others        |
| `[schema]`         | a list of such items                                 |
| a type or a union  | an instance; `object` accepts anything               |
| `Nullable(schema)` | null too                                             |
| a function         | what the schema that it returns for the object does  |
"""

import reprlib
from dataclasses import dataclass
from types import UnionType
from typing import Any


@dataclass(frozen=True)
class Nullable:
    schema: Any


def validate_json(value: Any, schema: Any, path: str = "") -> None:
    """Raise `ValueError`, naming the key, where `value` does not match `schema`."""
    match schema:
        case type() | UnionType():
            if not isinstance(value, schema):
                raise ValueError(f"{path}={reprlib.repr(value)} is not of type {getattr(schema, '__name__', schema)}")
        case Nullable():
            if value is not None:
                validate_json(value, schema.schema, path)
        case [item_schema]:
            validate_json(value, list, path)
            for index, item in enumerate(value):
                validate_json(item, item_schema, f"{path}[{index}]")
        case dict():
            validate_json(value, dict, path)
            for key, value_schema in schema.items():
                key_path = f"{path}.{key}" if path else key
                if key not in value:
                    raise ValueError(f"the key {key_path} is missing")
                validate_json(value[key], value_schema, key_path)
        case _:
            validate_json(value, dict, path)
            validate_json(value, schema(value), path)
