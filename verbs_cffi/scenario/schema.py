"""The JSON Schema of scenario files, from the keys' declarations.

For editors: it covers names, keywords, bounds and quantity syntax. The parser checks more.
"""

from collections.abc import Iterable
from typing import Any, Final

from verbs_cffi.model.host import EmulatedLink
from verbs_cffi.model.keys import KeyDeclaration, get_declared_keys
from verbs_cffi.model.pcie import BUS_ID_PATTERN
from verbs_cffi.scenario.expectations import METRICS
from verbs_cffi.scenario.hosts import HOST_KEYS
from verbs_cffi.scenario.quantities import EXAMPLES, HEXADECIMAL, INTEGER_UNITS, NUMBER
from verbs_cffi.scenario.sweeps import KEYS, LINK_KEY
from verbs_cffi.scenario.values import BOOLEANS, IMPLICIT_SECONDS_KEYS, get_value_syntax

type Schema = dict[str, Any]

_NULL: Final = {"type": "null"}
_TEXT: Final = {"type": ["string", "number", "boolean"]}


def build_json_schema() -> Schema:
    sweeps = {name: _build_ref(name) for name in KEYS}
    block = sweeps | {
        "include": _add_description(
            _allow_list(_build_object(sweeps)),
            "Combinations of values, each crossed with the sweeps.",
        ),
        "exclude": _add_description(_allow_list(_build_ref("selector")), "Cases to omit."),
        "expect": _add_description(
            _allow_list(_build_expectation()), "Limits that fail the run if violated."
        ),
    }
    sections = {
        "hosts": _add_description(
            _build_hosts(), "Where the workers run; omit to run both endpoints locally."
        ),
        "defaults": _add_description(_build_ref("scenario"), "Default keys of every scenario."),
        "scenarios": _add_description(
            _build_name_map(_build_ref("scenario")), "The scenarios, by name."
        ),
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "verbs-runner scenario file",
        **_build_object(sections | block),
        "patternProperties": {"^x-": {"description": "Ignored; use it to define anchors."}},
        "if": {"required": ["scenarios"]},
        "then": {"propertyNames": {"anyOf": [{"enum": list(sections)}, {"pattern": "^x-"}]}},
        "definitions": {
            "scenario": _build_any_of(_build_object(block), _NULL),
            "selector": _build_object(
                {name: _build_condition(name, key) for name, key in KEYS.items()}
            ),
            **{
                name: _add_description(_build_sweep(key), key.description)
                for name, key in KEYS.items()
            },
        },
    }


def _build_sweep(key: KeyDeclaration) -> Schema:
    item = _build_value(key)
    return _build_any_of(item, {"type": "array", "items": item, "minItems": 1})


def _build_value(key: KeyDeclaration) -> Schema:
    keywords, category = get_value_syntax(key)
    alternatives = _build_keywords(
        [*keywords, *BOOLEANS] if category == "boolean" else keywords, suggested=keywords
    )
    if "none" in keywords:
        alternatives.append(_NULL)
    if key.name == LINK_KEY:
        alternatives.append(
            _build_object(
                {name: _build_ref(f"{LINK_KEY}.{name}") for name in get_declared_keys(EmulatedLink)}
            )
        )
    elif category == "boolean":
        alternatives += [{"type": "boolean"}, {"enum": [0, 1]}]
    elif category == "number":
        alternatives += [_build_unitless_number(key), _build_quantity(key)]
    elif key.unit == "cpus":
        alternatives += [
            {"type": "integer", "minimum": 0},
            _build_pattern(r"[0-9]+(\s*[-,]\s*[0-9]+)*"),
        ]
    elif category == "text":
        alternatives.append(_TEXT)
    return _build_any_of(*alternatives)


def _build_keywords(accepted: Iterable[str], suggested: Iterable[str]) -> list[Schema]:
    """An enum for completion, and a pattern that accepts any letter case and dashes."""
    patterns = [
        "".join("[-_]" if letter == "_" else f"[{letter}{letter.upper()}]" for letter in keyword)
        for keyword in accepted
    ]
    alternatives: list[Schema] = [{"enum": list(suggested)}] if suggested else []
    return [*alternatives, _build_pattern("|".join(patterns))] if patterns else alternatives


def _build_unitless_number(key: KeyDeclaration) -> Schema:
    if key.choices:
        return {"enum": list(key.choices)}
    if key.unit in ("fraction", "percent"):
        return _build_any_of({"const": 0}, {"type": "number", "exclusiveMinimum": 1})
    if key.unit not in INTEGER_UNITS and key.name not in IMPLICIT_SECONDS_KEYS:
        return {"const": 0}
    bounds = {"minimum": key.minimum, "maximum": key.maximum}
    json_type = "integer" if key.unit in INTEGER_UNITS else "number"
    return {
        "type": json_type,
        **{name: bound for name, bound in bounds.items() if bound is not None},
    }


def _build_quantity(key: KeyDeclaration) -> Schema:
    suffix = "" if key.unit in (None, "gid", "gpu") else r"(\s*[A-Za-z/%\u00b5\u03bc ]+)?"
    item = f"({HEXADECIMAL}|{NUMBER}{suffix})"
    address = {
        "gid": r"|[0-9a-fA-F:.]*:[0-9a-fA-F:.]*|([0-9]+\.){3}[0-9]+",
        "gpu": f"|{BUS_ID_PATTERN}",
    }.get(key.unit or "", "")
    pattern = _build_pattern(rf"{item}(\s*\.\.\s*{item}(\s*[xX*+]\s*{item})?)?{address}")
    return pattern | {"patternErrorMessage": f"Expected {EXAMPLES[key.unit]}."}


def _build_condition(name: str, key: KeyDeclaration) -> Schema:
    if name == LINK_KEY:
        link_keys = get_declared_keys(EmulatedLink).items()
        return _build_any_of(
            _build_ref(name),
            _build_object({n: _build_condition(f"{LINK_KEY}.{n}", k) for n, k in link_keys}),
        )
    return (
        _build_any_of(_build_ref(name), _build_bounds(key))
        if get_value_syntax(key).category == "number"
        else _build_ref(name)
    )


def _build_bounds(key: KeyDeclaration) -> Schema:
    bound = _build_any_of(_build_unitless_number(key), _build_quantity(key))
    return _build_object({"min": bound, "max": bound}) | {"minProperties": 1}


def _build_expectation() -> Schema:
    metrics = {
        str(name): _add_description(_build_bounds(key), key.description)
        for name, key in METRICS.items()
    }
    return _build_object(
        metrics
        | {"where": _add_description(_build_ref("selector"), "The cases that the limits apply to.")}
    )


def _build_hosts() -> Schema:
    special: dict[str, Schema] = {
        "command": {"type": "array", "items": _TEXT},
        "env": {"type": "object", "additionalProperties": _TEXT},
    }
    keys = {
        name: _add_description(special.get(name) or _build_value(key), key.description)
        for name, key in HOST_KEYS.items()
    }
    return _build_any_of(
        {"enum": ["slurm"]}, _build_name_map(_build_any_of(_build_object(keys), _NULL))
    )


def _build_object(properties: dict[str, Schema]) -> Schema:
    """Names with dashes are accepted, but only those with underscores are suggested."""
    dashed = {
        name.replace("_", "-"): {"allOf": [schema], "doNotSuggest": True}
        for name, schema in properties.items()
        if "_" in name
    }
    return {"type": "object", "properties": properties | dashed, "additionalProperties": False}


def _build_name_map(schema: Schema) -> Schema:
    return {"type": "object", "additionalProperties": schema, "minProperties": 1}


def _allow_list(schema: Schema) -> Schema:
    return _build_any_of(schema, {"type": "array", "items": schema})


def _add_description(schema: Schema, description: str) -> Schema:
    return {"description": description, **({"allOf": [schema]} if "$ref" in schema else schema)}


def _build_any_of(*schemas: Schema) -> Schema:
    return {"anyOf": list(schemas)}


def _build_pattern(pattern: str) -> Schema:
    return {"type": "string", "pattern": f"^({pattern})$"}


def _build_ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}
