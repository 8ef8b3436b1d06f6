"""What NVIDIA's driver reports when a GPU or an NVSwitch fails: NVML's events, and the kernel's log."""

from gpuyard.simulator import kernel_log
from gpuyard.simulator.faults.injection import Injection
from gpuyard.simulator.machine import NVIDIA, SWITCH_ADDRESS
from gpuyard.simulator.nvidia import symptoms

RECOVERY_ACTIONS = (
    *("None", "GPU Reset Required", "Node Reboot Required"),
    *("Drain P2P", "Drain and Reset", "Recover IMEX Domain"),
)

_MAX_XIDS = 500
_OFF_THE_BUS = "GPU has fallen off the bus."
# The driver asks for a reset after these, unless it has confined one to a MIG instance.
_RESET_XIDS = (46, 48, 62, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158)
_TEXTS = {
    13: "Graphics SM Warp Exception on (GPC {gpc}, TPC {tpc}, SM 0): Out Of Range Address",
    31: "Ch 00000008, intr 00000000. MMU Fault: ENGINE GRAPHICS GPCCLIENT_T1_0 faulted @ 0x7f3a_c0000000. "
    "Fault is of type FAULT_PDE ACCESS_TYPE_VIRT_READ",
    48: "An uncorrectable double bit error (DBE) has been detected on GPU in the framebuffer "
    "at partition 4, subpartition 1.",
    63: "Row Remapper: New row marked for remapping, reset gpu to activate.",
    79: _OFF_THE_BUS,
    94: "Contained: SM (0x1). RST: No, D-RST: No",
    95: "Uncontained: LTC TAG (0x2,0x0). RST: Yes, D-RST: No",
    119: "Timeout after 6s of waiting for RPC response from GPU{minor} GSP! "
    "Expected function 76 (GSP_RM_CONTROL) (0x20801813 0x4c).",
}
_OTHER_TEXT = "Ch 00000008"
_NVLINK_UNITS = dict(
    enumerate(
        ("SAW_MVB", "RLW_RXPIPE", "TLW_RX", "TREX", "NVLPW_CTRL", "NETIR_LINK_EVT", "MSE_WATCHDOG"), start=144
    )
)
_ALWAYS_FATAL_SXIDS = (12020, 22003, 22011, *range(23001, 23018))
_SXID_TEXTS = {12028: "egress non-posted PRIV error (First)", 20034: "LTSSM Fault Up"}


def raise_xid(fault: Injection) -> None:
    card, xid = fault.card, fault.value()
    fault.require(card.vendor_id == NVIDIA, "is not an NVIDIA GPU, and only those raise Xids")
    fault.require("gi" in fault.options or "ci" not in fault.options, "needs gi=G for the ci=C of an Xid")
    if "log-only" not in fault.options:
        fault.require(len(card.xids) < _MAX_XIDS, f"has had {_MAX_XIDS} Xids, which is the limit")
    ids = {key: fault.number(key) for key in ("gi", "ci") if key in fault.options}
    card.nvml |= {f"xid_{key}.{len(card.xids)}": id_ for key, id_ in ids.items()}
    card.xids.append(xid)
    before = symptoms.recovery_action(card)
    if xid == 154:
        action = fault.number("action", before)
        card.faults = [name for name in card.faults if name not in ("reset", "reboot", "recovery-action")]
        _ask_for(fault, action)
        _log_recovery_action(fault, before if action != before else int(not action), action)
        return
    place = "".join(f" GPU-{'I' if key == 'gi' else 'CI'}:{id_:02}" for key, id_ in ids.items())
    _log_xid(fault, xid, _process(fault) + _text(fault, xid), place)
    if xid == 79:
        fault.log(f"NVRM: GPU {card.address}: {_OFF_THE_BUS}")
    is_fatal = xid in _RESET_XIDS or (xid in _NVLINK_UNITS and "fatal" in fault.options)
    _ask_for(fault, fault.number("action", int(is_fatal and not ids)))
    if "log-only" not in fault.options:
        _log_any_new_recovery_action(fault, before)


def lose(fault: Injection) -> None:
    fault.begin("lost")
    if fault.card.driver == "nvidia":
        _log_xid(fault, 79, _process(fault) + _OFF_THE_BUS)
        fault.log(f"NVRM: GPU {fault.card.address}: {_OFF_THE_BUS}")
        if symptoms.RECOVERY_ACTION in fault.card.nvml:
            _log_recovery_action(fault, symptoms.recovery_action(fault.card), 2)


def lose_at_probe(fault: Injection) -> None:
    fault.require_nvidia()
    fault.begin("lost")
    card = fault.card
    fault.log(
        f"NVRM: The NVIDIA GPU {card.address}\n"
        f"NVRM: (PCI ID: {card.vendor_id:04x}:{card.device_id or 0:04x}) installed in this system has\n"
        "NVRM: fallen off the bus and is not responding to commands."
    )


def fail_to_start(fault: Injection) -> None:
    fault.require_nvidia()
    fault.begin()
    fault.log(f"NVRM: GPU {fault.card.address}: RmInitAdapter failed! (0x62:0x40:1860)")
    fault.log(
        f"NVRM: GPU {fault.card.address}: rm_init_adapter failed, device minor number {fault.card.minor}"
    )


def raise_sxid(fault: Injection) -> None:
    links = int(fault.card.nvml.get("switch_links", 0))
    fault.require(links, "is not behind an NVSwitch, and only those raise SXids")
    fault.require(fault.number("link") < links, f"has the NVLinks 0 to {links - 1}")
    sxid = fault.value()
    # The line has the switch's own number for the link, as `nvidia-smi nvlink -R` shows it.
    position = [card.address for card in fault.machine.cards if card.is_listed_by_nvml or card is fault.card]
    link = position.index(fault.card.address) * links + fault.number("link")
    severity = "Fatal" if "fatal" in fault.options or sxid in _ALWAYS_FATAL_SXIDS else "Non-fatal"
    text = f"{sxid:05}, {severity}, Link {link:02} {_SXID_TEXTS.get(sxid, 'simulated error')}"
    fault.log(f"nvidia-nvswitch0: SXid (PCI:{SWITCH_ADDRESS}): {text}", kernel_log.ERROR)


def _ask_for(fault: Injection, action: int) -> None:
    if fault.options.get("needs") == "reboot" or action == 2:
        fault.begin("reboot")
    elif action == 1:
        fault.begin("reset")
    elif action:
        fault.begin("recovery-action", action)


def _text(fault: Injection, xid: int) -> str:
    if xid in _NVLINK_UNITS:
        severity = "Fatal" if "fatal" in fault.options else "Nonfatal"
        registers = " ".join(f"0x{value:08x}" for value in (0x004505C6, 0, 0, 0, 0, 0))
        return f"{_NVLINK_UNITS[xid]} {severity} XC0 i0 Link {fault.number('link'):02} ({registers})"
    text = _TEXTS.get(xid, _OTHER_TEXT)
    return text.format(gpc=fault.number("gpc"), tpc=fault.number("tpc"), minor=fault.card.minor)


def _process(fault: Injection) -> str:
    process = fault.process()
    return "pid={}, name={}, ".format(*process) if process else ""


def _log_any_new_recovery_action(fault: Injection, before: int) -> None:
    after = symptoms.recovery_action(fault.card)
    # A driver that has no recovery action, as before 565, has no Xid 154 either.
    if after != before and symptoms.RECOVERY_ACTION in fault.card.nvml:
        _log_recovery_action(fault, before, after)


def _log_recovery_action(fault: Injection, before: int, after: int) -> None:
    old, new = (f"{action:#x} ({RECOVERY_ACTIONS[action]})" for action in (before, after))
    _log_xid(fault, 154, f"GPU recovery action changed from {old} to {new}")


def _log_xid(fault: Injection, xid: int, text: str, instance: str = "") -> None:
    card = fault.card
    device = f"PCI:{card.address.rpartition('.')[0]}"
    if not card.named_in_log:
        card.named_in_log = "silent" not in fault.options
        if "uuid" in card.nvml:
            fault.log(f"NVRM: GPU at {device}: {card.nvml['uuid']}")
        if "serial" in card.nvml:
            fault.log(f"NVRM: GPU Board Serial Number: {card.nvml['serial']}")
    fault.log(f"NVRM: Xid ({device}{instance}): {xid}, {text}")
