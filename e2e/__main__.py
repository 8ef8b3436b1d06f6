"""`python -m e2e`: the commands behind `make demo`, `make down`, `make programs` and `make images`."""

from contextlib import suppress

import typer

from e2e import demo
from e2e.sandbox import product_image, programs, workload_images
from e2e.sandbox.commands import run_main
from e2e.sandbox.nvidia_packages import Unavailable
from e2e.sandbox.processes import why_no_namespaces

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
app.command("down")(demo.down)


@app.command("demo")
def run_demo(keep: bool = False) -> None:
    """Run pods with simulated GPUs on a throw-away cluster. With --keep the cluster stays up."""
    demo.demo(keep=keep)


@app.command()
def install(image: bool = False) -> None:
    """Download the sandbox's programs. With --image, also build the images that the suites use."""
    programs.install()
    if image and not why_no_namespaces():
        product_image.archive()
        with suppress(Unavailable):  # The tests that need these then skip, and say why.
            workload_images.archive()
            workload_images.triton()


run_main(app)
