"""`gpuyard verify`: checks a firmware image's files before a Job flashes them."""

import hashlib
from pathlib import Path
from typing import Annotated

import typer

from gpuyard.api.errors import GpuyardError


def verify(
    files: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE[=sha256:HEX]...", help="The files to check, each with an optional checksum."
        ),
    ],
) -> None:
    """Check that firmware files can be read, and that they have the given checksums."""
    for argument in files:
        name, _, expected = argument.partition("=")
        path = Path(name)
        try:
            with path.open("rb") as file:
                actual = f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"
        except OSError as error:
            raise GpuyardError(f"{path.name} cannot be read: {error.strerror}") from None
        if expected and actual != expected:
            raise GpuyardError(f"{path.name} has the checksum {actual}, and not {expected}")
