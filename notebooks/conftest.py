"""Tells nbval what may differ between two runs of a notebook."""

# The panel's live and saved forms hold ids, and later cells update them. Its text is compared.
_NOT_COMPARED = ("text/html", "application/vnd.thunder-magic.panel+json")

_VARYING = {
    r"eager [\d.]+ \S?s, compiled [\d.]+ \S?s, [\d.]+x": "TIMES",
    r"(?m)^  slowest steps.*(\n  .*)*": "STEPS",
    # How a model's operations are divided depends on the CPU and on the versions of libraries.
    r"\d[\d,]+ operations, [\d,]+ kernels?(, \w+ \d+%)+": "OPERATIONS",
}


def pytest_collectstart(collector):
    if hasattr(collector, "skip_compare"):
        collector.skip_compare += _NOT_COMPARED
        collector.sanitize_patterns.update(_VARYING)
