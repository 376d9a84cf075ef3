"""Finds the fastest size, then sweeps the QP count at that size, on the same workers.

Usage: python examples/sweep_dataframe.py [DEVICE]. It requires pandas.
"""

import sys

import verbs_cffi

STREAM = {"pattern": "stream", "op": "write", "device": sys.argv[1] if sys.argv[1:] else "auto"}
COLUMNS = ["size_bytes", "qps", "mbit_s", "usec_per_iter", "figures"]

with verbs_cffi.Session() as session:
    sizes = session.run_scenarios(STREAM | {"size": "64..1MiB x4", "qps": 1})
    if not sizes.passed:
        sys.exit(sizes.render_view())
    fastest = max(sizes.results, key=lambda result: result.mbit_s or 0)
    qps = session.run_scenarios(STREAM | {"size": fastest.case["size"], "qps": [2, 4]})

print(verbs_cffi.RunCollection([sizes, qps]).to_dataframe()[COLUMNS])
sys.exit(0 if qps.passed else 1)
