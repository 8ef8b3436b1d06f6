"""The table of faults, from which the parser, the help and the errors are all made."""

import re
from collections.abc import Iterator, Mapping
from difflib import get_close_matches

from gpuyard.api.errors import GpuyardError
from gpuyard.simulator import infiniband
from gpuyard.simulator.faults import intel, links, sensors, xids
from gpuyard.simulator.faults.injection import PROCESS, Fault, Injection, Values

_COUNT = range(1, 10**9 + 1)
_SECONDS = range(10**6 + 1)
_LINK = range(36)
_MAX_LENGTH = 500


def _clear(fault: Injection) -> None:
    fault.card.faults.clear()
    fault.card.defects.clear()
    for port in fault.machine.ports_next_to(fault.card):
        port.state, port.lanes = "up", infiniband.LANES


def _slowdown(help: str) -> Fault:
    return Fault(help, sensors.slow_down, options={"past": _SECONDS})


def _aer(kind: str) -> Fault:
    return Fault(f"The kernel counts and logs {kind} PCIe errors.", links.report_aer, _COUNT, True)


_XID_OPTIONS: Mapping[str, Values] = {
    **dict.fromkeys(("gi", "ci", "gpc", "tpc"), range(100)),
    **PROCESS,
    "fatal": None,
    "link": _LINK,
    "action": range(len(xids.RECOVERY_ACTIONS)),
}
FAULTS = {
    "xid": Fault("NVIDIA's driver raises this Xid.", xids.raise_xid, range(1, 1000), options=_XID_OPTIONS),
    "sxid": Fault(
        "The NVSwitch logs this SXid for one of the GPU's links.",
        xids.raise_sxid,
        range(10_000, 100_000),
        options={"fatal": None, "link": _LINK},
    ),
    "lost": Fault("The GPU falls off the bus.", xids.lose, options=PROCESS),
    "off-bus": Fault("NVIDIA's driver finds the GPU off the bus, and logs no Xid.", xids.lose_at_probe),
    "init-failed": Fault("RmInitAdapter fails, and NVML does not list the GPU.", xids.fail_to_start),
    "hang": Fault("NVML's calls block, or xe enters survivability mode.", intel.stop_responding),
    "miscompute": Fault("The validator's CUDA kernel gets one word wrong."),
    "job-timeout": Fault("xe or i915 ends one program's hung job.", intel.time_out_job, options=PROCESS),
    "gt-reset": Fault("xe or i915 resets the whole GPU.", intel.reset),
    "reset-failed": Fault("xe or i915 fails to reset the GPU.", intel.fail_reset),
    "wedged": Fault("xe logs that the GPU is wedged.", intel.wedge),
    "ecc": Fault("The memory has an uncorrectable error.", sensors.damage_memory),
    "remap": Fault("A row remap has failed.", sensors.damage_memory),
    "remap-pending": Fault("A row remap waits for a reset.", sensors.damage_memory),
    "remapped-rows": Fault(
        "This many rows were remapped for uncorrectable errors.", sensors.damage_memory, range(1, 10_000)
    ),
    "repair-pending": Fault("A memory channel's repair waits for a reset.", sensors.damage_memory),
    "sram-threshold": Fault("The SRAM's errors are above NVIDIA's threshold.", sensors.damage_memory),
    "overheat": Fault("The GPU is too hot, and throttled."),
    "hw-slowdown": _slowdown("The hardware slows the clocks, and gives no cause."),
    "hw-thermal": _slowdown("The hardware slows the clocks because of heat."),
    "power-brake": _slowdown("The power supply asserts the power brake."),
    "power-cap": _slowdown("The driver keeps to the power limit, which is normal."),
    "sw-thermal": _slowdown("The driver lowers the clocks because of heat."),
    "nvlink-down": Fault("This NVLink goes down.", sensors.take_nvlink_down, _LINK, True),
    "fabric-degraded": Fault("The NVLink fabric has limited capacity.", sensors.impair_fabric),
    "fabric-unhealthy": Fault("The NVLink fabric is unhealthy.", sensors.impair_fabric),
    "aer-correctable": _aer("correctable"),
    "aer-nonfatal": _aer("uncorrectable, non-fatal"),
    "aer-fatal": _aer("fatal"),
    "pcie-width": Fault("The PCIe link narrows to this many lanes.", links.narrow_link, ("1", "2", "4", "8")),
    "pcie-replays": Fault("NVML counts this many more PCIe replays.", links.replay_packets, _COUNT),
    "ib-down": Fault("The InfiniBand port next to the GPU goes down.", links.take_port_down),
    "ib-up": Fault("The InfiniBand port comes up again.", links.bring_port_up),
    "ib-flap": Fault(
        "The InfiniBand port goes down and up at once, so often.", links.flap_port, _COUNT, True
    ),
    "ib-slow": Fault("The InfiniBand port runs at half its rate.", links.slow_port),
    "ib-errors": Fault(
        "The InfiniBand port counts this many errors, by default in symbol_error.",
        links.count_port_errors,
        _COUNT,
        options={"counter": tuple(infiniband.COUNTER_FOLDERS)},
    ),
    "nic-power": Fault("The NIC logs that its slot has too little power.", links.log_nic_event),
    "nic-overheat": Fault("The NIC logs that its cable's module is too hot.", links.log_nic_event),
    "clear": Fault("All of the GPU's faults end, and those of its InfiniBand port.", _clear),
}
COMMON_OPTIONS: Mapping[str, tuple[Values, str]] = {
    "needs": (("reboot",), "Only a reboot cures the fault, and NVIDIA's driver asks for one."),
    "survives": (
        ("reset", "reboot"),
        "The fault shows again at once after a reset, or after both a reset and a reboot.",
    ),
    "returns": (_SECONDS, "The fault comes back this many seconds after each reset or reboot."),
    "log-only": (None, "The kernel's log gets the lines, and nothing else changes."),
    "silent": (None, "The kernel's log gets nothing."),
    "age": (_SECONDS, "The lines are dated this many seconds ago, but not before the log's last."),
}


def parse(text: str) -> tuple[str, dict[str, str]]:
    """Return the name and the options of a fault such as `xid=13,pid=7`. Its value is under its name."""
    if len(text) > _MAX_LENGTH:
        raise GpuyardError(f"a fault has {_MAX_LENGTH} characters at most")
    items = [(key.strip().lower(), value) for key, _, value in (i.partition("=") for i in text.split(","))]
    name = items[0][0]
    if name not in FAULTS:
        guess = "".join(f"did you mean {match}? " for match in get_close_matches(name, FAULTS, 1))
        raise GpuyardError(f"{name!r} is not a fault; {guess}`gpuyard simulate faults` lists them")
    fault = FAULTS[name]
    known = {**fault.options, **{key: values for key, (values, _) in COMMON_OPTIONS.items()}}
    options = {}
    if items[0][1] or not fault.value_is_optional:
        options[name] = _checked(name, items[0][1], fault.value)
    for key, value in items[1:]:
        if key not in known:
            raise GpuyardError(f"{key!r} is not an option of {name}, which takes {', '.join(known)}")
        options[key] = _checked(key, value, known[key])
    return name, {key: value for key, value in options.items() if value or key != name}


def usage() -> Iterator[str]:
    """Yield the lines that describe every fault and option."""
    yield "Faults, as in `gpuyard simulate fault DIR --gpu PCI_ADDRESS xid=13,pid=4242,name=python3`:"
    for name, fault in FAULTS.items():
        value = _syntax("", fault.value)
        yield f"  {name + (f'[{value}]' if fault.value_is_optional else value):<24}{fault.help}"
        if fault.options:
            yield f"{'':26}Options: {', '.join(_syntax(*option) for option in fault.options.items())}"
    yield "Options of every fault:"
    yield from (f"  {_syntax(key, values):<24}{help}" for key, (values, help) in COMMON_OPTIONS.items())


def _syntax(key: str, values: Values) -> str:
    if values is None:
        return key
    return f"{key}={'|'.join(values) if isinstance(values, tuple) else 'TEXT' if values is str else 'N'}"


def _checked(key: str, given: str, values: Values) -> str:
    word = given.strip().lower()
    if values is None:
        if word:
            raise GpuyardError(f"{key} takes no value")
    elif isinstance(values, range):
        if not re.fullmatch(r"[0-9]{1,10}", word) or int(word) not in values:
            raise GpuyardError(f"{key} takes a number from {values[0]} to {values[-1]}, not {given!r}")
    elif isinstance(values, tuple):
        if word not in values:
            raise GpuyardError(f"{key} takes {' or '.join(values)}, not {given!r}")
    else:
        return re.sub(r"\\x([0-7][0-9a-fA-F])", lambda escape: chr(int(escape[1], 16)), given)
    return word
