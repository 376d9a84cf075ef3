"""Record files, metrics and regression verdicts. Does not depend on libibverbs."""
