"""Writes the key tables of the scenario reference from the keys' declarations.

Usage: python -m verbs_cffi.scenario.reference docs/scenarios.md
"""

import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from tabulate import tabulate

from verbs_cffi.model.case import Case
from verbs_cffi.model.host import EmulatedLink, Placement
from verbs_cffi.model.keys import AUTO, KeyDeclaration, get_declared_keys
from verbs_cffi.model.units import format_quantity
from verbs_cffi.scenario.expectations import METRICS
from verbs_cffi.scenario.hosts import HOST_KEYS
from verbs_cffi.scenario.quantities import EXAMPLES
from verbs_cffi.scenario.values import get_value_syntax


def update_tables(markdown: str) -> str:
    """Fills each pair of `<!-- table: NAME -->` and `<!-- end -->` in `markdown`."""
    placement_keys = get_declared_keys(Placement)
    metric_rows = [
        (f"`{name}`", EXAMPLES[key.unit], key.description) for name, key in METRICS.items()
    ]
    tables = {
        "case": _format_key_table(
            {
                name: key
                for name, key in get_declared_keys(Case).items()
                if name not in placement_keys
            }
        ),
        "placement": _format_key_table(placement_keys),
        "link": _format_key_table(get_declared_keys(EmulatedLink)),
        "host": _format_key_table(
            {name: key for name, key in HOST_KEYS.items() if name not in placement_keys}
        ),
        "metrics": _format_table(metric_rows, ("Metric", "Limit", "Meaning")),
    }
    return re.sub(
        r"(?s)(<!-- table: (\w+) -->\n).*?(<!-- end -->)",
        lambda match: f"{match[1]}{tables[match[2]]}\n{match[3]}",
        markdown,
    )


def _format_key_table(keys: Mapping[str, KeyDeclaration]) -> str:
    rows = [
        (f"`{name}`", _format_default(key), _format_values(key), key.description)
        for name, key in keys.items()
    ]
    return _format_table(rows, ("Key", "Default", "Values", "Meaning"))


def _format_table(rows: Sequence[Sequence[str]], headers: tuple[str, ...]) -> str:
    """Unpadded, so that a change to one key changes one line."""
    padded = tabulate(rows, headers, tablefmt="github", disable_numparse=True)
    return re.sub(r"-{4,}", "---", re.sub(r" {2,}", " ", padded))


def _format_default(key: KeyDeclaration) -> str:
    if isinstance(key.default, bool):
        return str(key.default).lower()
    if key.default in (None, (), {}):
        return "none"
    return "auto" if key.default in (AUTO, "auto") else format_quantity(key.default, key.unit)


def _format_values(key: KeyDeclaration) -> str:
    keywords, category = get_value_syntax(key)
    if key.choices:
        return ", ".join(map(str, key.choices))
    if category == "boolean":
        return "true, false"
    if key.minimum is not None and key.maximum is not None and key.unit != "gpu":
        low, high = (
            f"2^{int(bound).bit_length() - 1}"
            if key.unit is None and bound >= 1 << 16 and int(bound).bit_count() == 1
            else format_quantity(bound, key.unit)
            for bound in (key.minimum, key.maximum)
        )
        extra_keywords = [keyword for keyword in keywords if keyword not in ("auto", "none")]
        return ", ".join([f"{low} to {high}", *extra_keywords])
    if key.unit:
        return EXAMPLES[key.unit]
    collections = {"emulator": "keys of a link", "command": "a list", "env": "names and values"}
    return collections.get(key.name) or ("text" if category == "text" else ", ".join(keywords))


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(update_tables(path.read_text(encoding="utf-8")), encoding="utf-8")
