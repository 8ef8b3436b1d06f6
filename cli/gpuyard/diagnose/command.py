"""The flags of `gpuyard diagnose`, and the reading of its input."""

import json
import os
import sys
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from gpuyard.api.errors import GpuyardError
from gpuyard.cli.options import option
from gpuyard.domain.kernel_log.kmsg import MAX_RECORD_BYTES

MAX_BYTES = 64 * 2**20


class Output(StrEnum):
    TABLE = "table"
    JSON = "json"


def diagnose(
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE",
            help="The output of dmesg or `journalctl -k`, a syslog, or /dev/kmsg. Give - for stdin.",
            show_default=False,
        ),
    ],
    output: Annotated[
        Output,
        option("--output", "Print a table or JSON.", "-o", metavar="|".join(Output), case_sensitive=False),
    ] = Output.TABLE,
) -> None:
    """Show the GPU errors in a kernel log, and what to do about each. This needs no cluster and no GPU."""
    from gpuyard.cli.gpuyard.diagnose.findings import diagnose_log

    name = "the input" if file == Path("-") else str(file)
    try:
        data = _read(file)
    except OSError as error:
        raise GpuyardError(f"cannot read {name}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise GpuyardError(f"{name} is larger than {MAX_BYTES // 2**20} MiB; give only the part that matters")
    diagnosis = diagnose_log(data)
    if not diagnosis.kernel_records:
        raise GpuyardError(
            f"{name} has no line of a kernel log; give the plain text that `dmesg` or `journalctl -k` prints"
        )
    if diagnosis.skipped_records:
        print(
            f"gpuyard: lines that quote a GPU error but do not begin as the kernel's own do were left out: "
            f"{diagnosis.skipped_records:,}",
            file=sys.stderr,
        )
    if output is Output.JSON:
        document = {
            "kernelRecords": diagnosis.kernel_records,
            "skippedRecords": diagnosis.skipped_records,
            "findings": [finding.to_json() for finding in diagnosis.findings],
        }
        print(json.dumps(document, indent=2))
    else:
        from gpuyard.cli.gpuyard.diagnose.table import print_diagnosis

        print_diagnosis(diagnosis)


def _read(file: Path) -> bytes:
    """Return up to a little more than the limit."""
    if file == Path("-"):
        return sys.stdin.buffer.read(MAX_BYTES + 1)
    with file.open("rb") as stream:
        if not file.is_char_device() or stream.isatty():
            return stream.read(MAX_BYTES + 1)
        # /dev/kmsg has no end. It would wait for the next record.
        os.set_blocking(stream.fileno(), False)
        data = bytearray()
        with suppress(BlockingIOError):
            while len(data) <= MAX_BYTES:
                with suppress(BrokenPipeError):  # The kernel has overwritten the next record.
                    record = os.read(stream.fileno(), MAX_RECORD_BYTES)
                    if not record:
                        break
                    data += record
        return bytes(data)
