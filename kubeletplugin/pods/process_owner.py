"""Finds the pod of a process that a driver has blamed, from the host's /proc."""

import os
import re
import time
from typing import NamedTuple

from gpuyard.domain.health import GpuProcess
from gpuyard.vendors.hardware.host import Host, read_text

# The kubelet names a pod's cgroup `pod<UID>` with the cgroupfs driver, and `kubepods-<class>-pod<UID>.slice`,
# with underscores for dashes, with the systemd driver. The folders above it are of no use, because a cgroup
# namespace shows them as `..`. A static pod's UID has no dashes.
_POD_CGROUP = re.compile(
    r"/(?:[\w-]*kubepods-(?:\w+-)?)?pod([0-9a-f]{8}(?:[-_]?[0-9a-f]{4}){3}[-_]?[0-9a-f]{12})(?:\.slice)?[/:]"
)
_MAX_NAME_LENGTH = 15
# The start time is the 22nd field of /proc/<pid>/stat, and so the 20th after the name.
_START_TIME_INDEX = 19


class ProcessOwner(NamedTuple):
    pod_uid: str | None
    """The UID by which the kubelet knows the process's pod. None if the process is in no pod's cgroup."""


def process_owner(
    host: Host, process: GpuProcess | None, occurred: float | None = None
) -> ProcessOwner | None:
    """Return None if the process has ended, or if another process may have its ID now.

    `occurred` is the wall-clock time of an error that was not read at once.
    """
    if not (process and process.pid):
        return None
    folder = host.path("/proc") / str(process.pid)
    cgroups = read_text(folder / "cgroup")
    if not cgroups:
        return None
    name = process.name[:_MAX_NAME_LENGTH].strip()
    if name and name != read_text(folder / "comm"):
        return None
    if occurred is not None:
        started = _start_time(host, process.pid)
        if started is None or started > occurred:
            return None
    # Only a line's first match counts, since a container may create cgroups of any name below its own.
    matches = (_POD_CGROUP.search(f"{line}/") for line in cgroups.splitlines())
    uids = {match[1].replace("_", "-") for match in matches if match}
    return ProcessOwner(next(iter(uids), None)) if len(uids) <= 1 else None


def _start_time(host: Host, pid: int) -> float | None:
    """Return the wall-clock time at which the process started."""
    uptime = re.match(r"\d+\.\d+", read_text(host.path("/proc/uptime")) or "")
    # The name comes before the numbers, and may itself have spaces and parentheses.
    fields = (read_text(host.path("/proc") / str(pid) / "stat") or "").rpartition(")")[2].split()
    if not (uptime and len(fields) > _START_TIME_INDEX and fields[_START_TIME_INDEX].isdecimal()):
        return None
    return time.time() - float(uptime[0]) + int(fields[_START_TIME_INDEX]) / os.sysconf("SC_CLK_TCK")
