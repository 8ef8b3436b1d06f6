"""`make dist`: builds the wheel, and packages the chart with the release's image filled in."""

import re
import shutil
import sys
import tempfile
from pathlib import Path

import typer

from e2e.sandbox import chart, commands, programs
from e2e.sandbox.commands import run_main
from gpuyard.api.errors import GpuyardError

DIST = programs.PROJECT / "build/dist"


def dist(repository: str = "gpuyard", digest: str = "") -> None:
    """Write the wheel and the chart into build/dist."""
    programs.install()
    shutil.rmtree(DIST, ignore_errors=True)
    pip = (sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--no-build-isolation")
    commands.run(*pip, f"--wheel-dir={DIST}", programs.PROJECT)
    package_chart(DIST, repository, digest)
    print(*sorted(path.name for path in DIST.iterdir()), sep="\n")


def package_chart(folder: Path, repository: str, digest: str) -> Path:
    """Package a copy of the chart whose default image is REPOSITORY@DIGEST, and return its path."""
    if not re.fullmatch(r"[\w.:/-]+@(sha256:[0-9a-f]{64})?", f"{repository}@{digest}"):
        raise GpuyardError(f"{repository}@{digest} is not a repository and a sha256 digest")
    with tempfile.TemporaryDirectory() as scratch:
        values = Path(shutil.copytree(chart.CHART, Path(scratch, "gpuyard")), "values.yaml")
        text = values.read_text().replace("repository: gpuyard", f'repository: "{repository}"', 1)
        values.write_text(text.replace('digest: ""', f'digest: "{digest}"', 1))
        programs.run("helm", "package", values.parent, f"--destination={folder}")
    return next(folder.glob("gpuyard-*.tgz"))


if __name__ == "__main__":
    run_main(lambda: typer.run(dist))
