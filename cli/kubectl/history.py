"""`kubectl gpu find` and `kubectl gpu history`."""

import json
import re
import time
from collections.abc import Callable
from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated, Any

import typer

from gpuyard.api import history as api
from gpuyard.cli import options
from gpuyard.cli.options import option

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


class Output(StrEnum):
    TABLE = "table"
    WIDE = "wide"
    JSON = "json"


GPU_HELP = "A serial or a UUID, the start of one, or NODE/PCI_ADDRESS."
Format = Annotated[Output, typer.Option("--output", "-o", help="What to print.", case_sensitive=False)]
Context = Annotated[str | None, option("--context", "The kubeconfig's context.", metavar="NAME")]
Home = Annotated[
    str | None, option("--controller-namespace", "If not the one in the policy's status.", metavar="NAME")
]
Local = Annotated[
    int | None,
    option(
        "--local-port", "Ask a controller that runs on this machine, at its --history-port.", min=1, max=65535
    ),
]


def find(
    gpu: Annotated[str, typer.Argument(metavar="GPU", help=GPU_HELP)],
    output: Format = Output.TABLE,
    kubeconfig: options.Kubeconfig = None,
    context: Context = None,
    home: Home = None,
    local_port: Local = None,
    api_timeout: options.ApiTimeout = 30,
) -> None:
    """Where a GPU is, or was last seen."""
    from gpuyard.cli.kubectl import tables
    from gpuyard.cli.kubectl.desk import Desk

    answer = Desk(kubeconfig, context, home, local_port, api_timeout).ask(api.FIND_PATH, {"gpu": gpu})
    _show(answer, output, tables.print_places)


def history(
    gpu: Annotated[str | None, typer.Argument(metavar="[GPU]", help=GPU_HELP)] = None,
    chassis: Annotated[str | None, typer.Option(help="All the GPUs of a chassis.", metavar="SERIAL")] = None,
    pod: Annotated[
        str | None, typer.Option(help="The GPUs that a pod had.", metavar="[NAMESPACE/]NAME")
    ] = None,
    namespace: Annotated[
        str, typer.Option("--namespace", "-n", help="The pod's.", metavar="NAME")
    ] = "default",
    since: Annotated[
        str | None, typer.Option(help="Such as 30d, 1h30m or 2026-11-01.", metavar="WHEN")
    ] = None,
    output: Format = Output.TABLE,
    kubeconfig: options.Kubeconfig = None,
    context: Context = None,
    home: Home = None,
    local_port: Local = None,
    api_timeout: options.ApiTimeout = 30,
) -> None:
    """Where a GPU has been, who had it, its faults and replacements, and the gaps in that record."""
    pod = pod and (pod if "/" in pod else f"{namespace}/{pod}")
    query = {key: name for key, name in zip(api.SUBJECTS, (gpu, chassis, pod), strict=True) if name}
    if len(query) != 1:
        raise typer.BadParameter("give one of GPU, --chassis and --pod")
    query |= {"since": str(_moment(since))} if since else {}

    from gpuyard.cli.kubectl import tables
    from gpuyard.cli.kubectl.desk import Desk

    answer = Desk(kubeconfig, context, home, local_port, api_timeout).ask(api.TIMELINE_PATH, query)
    _show(answer, output, tables.print_timeline)


def _show(answer: dict[str, Any], output: Output, table: Callable[[dict[str, Any], bool], None]) -> None:
    if output is Output.JSON:
        print(json.dumps(answer, indent=2))
    else:
        table(answer, output is Output.WIDE)


def _moment(text: str) -> float:
    """A time with no zone is in UTC, as all that is printed is."""
    part = "([0-9]{1,9})([smhdw])"
    if re.fullmatch(f"({part})+", ago := text.strip().lower()):
        return time.time() - sum(int(count) * _UNITS[unit] for count, unit in re.findall(part, ago))
    try:
        moment = datetime.fromisoformat(text.strip().upper())
    except ValueError:
        raise typer.BadParameter(
            f"{text!r:.40} is not like 30d, 1h30m or 2026-11-01", param_hint="--since"
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
