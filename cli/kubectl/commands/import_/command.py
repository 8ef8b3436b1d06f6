"""`kubectl gpu import`: prints gpuyard's equivalent of a vendor's operator's settings."""

import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import StrEnum
from typing import Annotated

import typer

from gpuyard.api.errors import GpuyardError
from gpuyard.api.modes import MODE_LABEL, Mode
from gpuyard.cli.kubectl.commands.import_ import cluster, files
from gpuyard.cli.kubectl.commands.import_.cluster import Installation
from gpuyard.cli.kubectl.commands.import_.mode import Usage, choose_mode, read_usage
from gpuyard.cli.kubectl.commands.import_.output import report_lines, to_yaml
from gpuyard.cli.kubectl.shared.cluster import if_allowed, list_required
from gpuyard.cli.kubectl.shared.command import command, group
from gpuyard.cli.kubectl.shared.output import Cell, CommandResult, Table, join_names
from gpuyard.cli.kubectl.shared.session import Session
from gpuyard.domain.text import printable
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import NODE
from gpuyard.vendors.importing.result import Imported, convert
from gpuyard.vendors.registry import VENDORS

app = group()

_OMISSION_COLUMNS: dict[str, Cell] = {
    "SOURCE": lambda omission: omission.origin,
    "SETTING": lambda omission: omission.path,
    "REASON": lambda omission: omission.reason,
}
_READABLE = "the settings of NVIDIA's GPU Operator or of Intel's operator"


class ModeChoice(StrEnum):
    AUTO = "auto"
    DP = "dp"
    DRA = "dra"
    NONE = "none"


@command(app, "import")
async def import_settings(
    session: Session,
    filenames: Annotated[
        list[str] | None,
        typer.Option(
            "--filename",
            "-f",
            help="Read this YAML or JSON file, and no cluster. Repeat it for more. Standard input is -.",
            metavar="FILE",
        ),
    ] = None,
    values: Annotated[
        bool, typer.Option("--values", help="Print values for gpuyard's chart instead of resources.")
    ] = False,
    mode: Annotated[
        ModeChoice,
        typer.Option(
            "--mode",
            help="Give the ClusterPolicy this mode. By default, the present workloads decide.",
            metavar="|".join(ModeChoice),
            case_sensitive=False,
        ),
    ] = ModeChoice.AUTO,
    operator_namespace: Annotated[
        str | None,
        typer.Option(
            "--operator-namespace",
            help="Look for the operator's ConfigMaps in this namespace, if its resources do not name theirs.",
            metavar="NAME",
        ),
    ] = None,
) -> CommandResult:
    """Print gpuyard's equivalent of the settings of a vendor's operator, and change nothing.

    The settings come from the cluster, or from files: the Helm values, ClusterPolicy, NVIDIADrivers and
    ConfigMaps of NVIDIA's GPU Operator, and Intel's ClusterPolicy. Standard error lists each setting that is
    in use and is not carried over. With -n, give the namespace that gpuyard is to be installed in.
    """
    if session.namespace and not re.fullmatch("[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", session.namespace):
        raise typer.BadParameter("this is not a namespace's name", param_hint="--namespace")
    usage = None
    if filenames:
        imported, installation = _from_files(filenames), Installation()
    else:
        client = await session.client()
        imported, usage = await _from_cluster(client, operator_namespace)
        installation = await cluster.find_installation(client)
    installation = replace(installation, namespace=session.namespace or installation.namespace)

    lines = []
    if mode is ModeChoice.AUTO:
        chosen, reason = choose_mode(imported.modes, usage)
        lines.append(f"The mode is {chosen}, because {reason}.")
    else:
        chosen = Mode(mode.value)
    lines += _mode_warnings(chosen, imported, installation)
    lines += report_lines(imported, installation.namespace, as_values=values)
    if values:
        data = imported.values(chosen, installation.policy_name)
        documents = [data]
    else:
        documents = imported.objects(chosen, installation.policy_name, installation.namespace)
        data = {"apiVersion": "v1", "kind": "List", "items": documents}
    for line in lines:
        print(printable(line), file=sys.stderr)
    return CommandResult(data, [Table(imported.omissions, _OMISSION_COLUMNS)], manifest=to_yaml(documents))


def _mode_warnings(chosen: Mode, imported: Imported, installation: Installation) -> Iterator[str]:
    for vendor, mode in imported.modes.items():
        if chosen not in (mode, Mode.NONE):
            yield (
                f"The settings for {vendor} are those of the mode {mode}. If workloads need that mode, "
                f"give their nodes the label {MODE_LABEL}={mode}."
            )
    present = installation.spec.get("resourceRegistration", Mode.NONE)
    vendors = installation.spec.get("vendors", VENDORS)
    if present != Mode.NONE and (present != chosen or set(vendors) != set(imported.vendors)):
        yield (
            f"The ClusterPolicy {installation.policy_name} now has the mode {present} for "
            f"{' and '.join(vendors)}. The result changes that, also on nodes that gpuyard serves."
        )


def _from_files(paths: Sequence[str]) -> Imported:
    imported = convert(files.read_documents(paths))
    # An object of another kind is often in the same file, but a file of unknown keys is a mistake.
    unknown = [document for document in imported.unused if not (document.kind and imported.vendors)]
    if unknown or not imported.vendors:
        subject = join_names(document.title for document in unknown) or join_names(paths)
        raise GpuyardError(f"import finds none of {_READABLE} in {subject}")
    return imported


async def _from_cluster(client: Client, operator_namespace: str | None) -> tuple[Imported, Usage | None]:
    documents = await cluster.list_documents(client)
    if not documents:
        raise GpuyardError(f"the cluster has none of {_READABLE}; give files with -f")
    nodes = await list_required(client, NODE)
    labels = [node["metadata"].get("labels", {}) for node in nodes]
    wanted = convert(documents, node_labels=labels).wanted_config_maps
    config_maps = await cluster.fetch_config_maps(client, wanted, documents, operator_namespace)
    imported = convert(documents, config_maps, labels)
    if imported.missing_config_maps and not operator_namespace:
        imported.notes.append("If the operator's ConfigMaps are not found, name their --operator-namespace.")
    usage = await if_allowed(read_usage(client, imported.vendors, nodes))
    if usage is None:
        imported.notes.append(
            "You may not list pods and ResourceClaims, so only the settings chose the mode."
        )
    return imported, usage
