"""`python -m e2e.benchmarks`: the command behind `make bench`."""

from typing import Annotated

import typer

from e2e.benchmarks import report
from e2e.sandbox.commands import run_main

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def bench(
    parts: Annotated[list[str] | None, typer.Argument(help="The parts to run. The default is all.")] = None,
    peer: Annotated[str | None, typer.Option(help="A command that runs NVIDIA's DRA driver.")] = None,
) -> None:
    """Measure gpuyard, print a table, and write build/bench.json."""
    report.bench(peer, parts or ())


run_main(app)
