"""How a scenario key is declared: type, bounds, unit and help in one annotation."""

from functools import cache
from typing import Annotated, Any, Final, Literal, get_args, get_origin

import msgspec

AUTO: Final = -1
"""The value of an integer key that is `auto`, until the case is resolved against its devices."""

Unit = Literal[
    "bytes", "seconds", "bit/s", "message/s", "load", "fraction", "percent", "cpus", "gid", "gpu"
]


class FrozenStruct(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Base of the immutable scenario and protocol values."""


class RecordStruct(msgspec.Struct, frozen=True, kw_only=True):
    """Base of the record's parts. Readers ignore fields that they do not know."""


def declare_key(
    description: str,
    *,
    unit: Unit | None = None,
    minimum: float | None = None,
    maximum: float | None = None,
    choices: tuple[int, ...] = (),
) -> msgspec.Meta:
    """`minimum` and `maximum` bound the user's input, so they exclude AUTO."""
    extra = {"unit": unit, "minimum": minimum, "maximum": maximum, "choices": choices}
    return msgspec.Meta(description=description, extra=extra)


class KeyDeclaration(FrozenStruct, frozen=True, kw_only=True):
    """A key's declaration, read back from its annotation."""

    name: str
    type: Any
    default: Any
    description: str
    unit: Unit | None
    minimum: float | None
    maximum: float | None
    choices: tuple[int, ...]


@cache
def get_declared_keys(owner: type[FrozenStruct]) -> dict[str, KeyDeclaration]:
    """Returns the keys that a user may write for `owner`, in the order of their declaration."""
    keys = {}
    for field in msgspec.structs.fields(owner):
        if get_origin(field.type) is Annotated:
            value_type, meta = get_args(field.type)
            default = field.default_factory() if callable(field.default_factory) else field.default
            keys[field.name] = KeyDeclaration(
                name=field.name,
                type=value_type,
                default=default,
                description=meta.description,
                **meta.extra,
            )
    return keys


def to_json_keys(value: FrozenStruct) -> dict[str, Any]:
    """Returns the keys as JSON values, with AUTO as the string "auto"."""
    keys: dict[str, Any] = msgspec.to_builtins(value)
    return {name: "auto" if item == AUTO else item for name, item in keys.items()}
