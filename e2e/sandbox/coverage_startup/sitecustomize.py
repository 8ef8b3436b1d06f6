"""Python imports this as it starts, when `make coverage` has put this folder on PYTHONPATH."""

from importlib.util import find_spec

# The packaging tests make virtual environments that have only gpuyard's own dependencies.
if find_spec("coverage"):
    from e2e.sandbox import process_coverage

    process_coverage.start()
