"""Reads record files without the package, to compare stored fields with decoded ones."""

import json


def load_raw_record(path):
    """Returns a .json or .jsonl record as one JSON document."""
    if path.suffix == ".json":
        return json.loads(path.read_bytes())
    header, *rows = map(json.loads, path.read_bytes().splitlines())
    return header | {"results": rows}


def contains_fields(actual, expected):
    """Whether `actual` has every field of `expected`, recursively; extra fields are allowed."""
    if isinstance(expected, dict):
        return all(
            name in actual and contains_fields(actual[name], value)
            for name, value in expected.items()
        )
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(
            map(contains_fields, actual, expected, strict=True)
        )
    return actual == expected
