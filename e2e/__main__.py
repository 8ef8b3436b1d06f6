"""The commands behind the Makefile's targets."""

import signal
import sys
from contextlib import suppress
from typing import Annotated

import typer

from e2e import demo
from e2e.benchmarks import report
from e2e.sandbox import product_image, programs, workload_images
from e2e.sandbox.nvidia_packages import Unavailable
from e2e.sandbox.processes import why_no_namespaces
from gpuyard.api.errors import GpuyardError
from hack import generate, rbac_audit, release

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
app.command("down")(demo.down)
app.command("generate")(generate.generate)
app.command("dist")(release.dist)
app.command("roles")(rbac_audit.unused)


@app.command()
def install(image: bool = False) -> None:
    programs.install()
    if image and not why_no_namespaces():
        product_image.archive()
        with suppress(Unavailable):  # The tests that need these then skip, and say why.
            workload_images.archive()
            workload_images.triton()


@app.command("demo")
def run_demo(keep: bool = False) -> None:
    demo.demo(keep=keep)


@app.command("bench")
def run_bench(
    parts: Annotated[list[str] | None, typer.Argument()] = None,
    peer: Annotated[str | None, typer.Option(help="A command that runs NVIDIA's DRA driver.")] = None,
) -> None:
    report.bench(peer, parts or ())


signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the cluster is removed.
try:
    app()
except (GpuyardError, TimeoutError) as error:
    sys.exit(f"error: {error}")
