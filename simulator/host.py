"""A simulated host on disk. Its state is in files, so any process can change it at any time."""

import fcntl
import json
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import asdict
from pathlib import Path
from typing import Self

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.documents import load_json
from gpuyard.domain.pci import pci_address
from gpuyard.simulator import binding, kernel, maintenance, partitions, tree
from gpuyard.simulator.machine import NVIDIA, SETTINGS_FOLDER, STATE_FOLDER, SimulatedDevice, SimulatedMachine
from gpuyard.simulator.nvidia import driver, persistence
from gpuyard.vendors.hardware.host import read_text

VERSION = 1

_DESCRIPTION = f"{STATE_FOLDER}/machine.json"
_LOCK = f"{STATE_FOLDER}/lock"
_OLD_LINKS = f"{STATE_FOLDER}/old-links"
_MAX_BYTES = 16 * 2**20
_MAX_XIDS = 500
# The driver asks for a reset after these, unless it has confined one to a MIG instance.
_RESET_XIDS = (46, 48, 62, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158)


class SimulatedHost:
    def __init__(self, root: Path) -> None:
        if not (root / _DESCRIPTION).is_file():
            raise GpuyardError(f"{root} is not a simulated host; build one with `gpuyard simulate create`")
        self.root = root

    @classmethod
    def create(cls, root: Path, machine: SimulatedMachine) -> Self:
        if root.exists() and (not root.is_dir() or any(root.iterdir())):
            raise GpuyardError(f"{root} already exists and is not an empty folder")
        tree.update(root, {}, _tree(machine), root / _OLD_LINKS)
        return cls(root)

    @property
    def machine(self) -> SimulatedMachine:
        try:
            path = self.root / _DESCRIPTION
            if path.stat().st_size > _MAX_BYTES:
                raise ValueError(f"it is larger than {_MAX_BYTES // 2**20} MiB")
            fields = load_json(path.read_bytes())
            version = fields.pop("version")
            if version != VERSION:
                raise ValueError(f"it has version {version}")
            return SimulatedMachine(
                **fields | {"cards": [SimulatedDevice(**card) for card in fields["cards"]]}
            )
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise GpuyardError(
                f"cannot read {self.root / _DESCRIPTION} ({error}); build the host anew"
            ) from None

    @contextmanager
    def change(self) -> Iterator[SimulatedMachine]:
        """Yield the machine's description for editing. The host's files are updated when the block ends."""
        with (self.root / _LOCK).open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            before = self.machine
            after = deepcopy(before)
            yield after
            tree.update(self.root, _tree(before), _tree(after), self.root / _OLD_LINKS)

    def react(self) -> None:
        """Answer the pending writes to sysfs, as the kernel would, and the requests of stand-in programs."""
        if requests := maintenance.requests(self.root):
            with self.change() as machine:
                answers = {path: maintenance.answer(self.root, machine, path) for path in requests}
            for path, said in answers.items():
                path.with_suffix(".answer").write_text(f"{said}\n")
        if any(binding.requests(self.root)) or any(self._asked_functions(self.machine)):
            with self.change() as machine:
                for path in list(binding.requests(self.root)):
                    binding.answer(self.root, machine, path, kernel.folders(machine))
                for card, count in list(self._asked_functions(machine)):
                    partitions.set_functions(machine, card, count)

    def reboot(self) -> None:
        with self.change() as machine:
            machine.boot_id = str(uuid.uuid4())
            machine.cards = [card for card in machine.cards if not card.parent]
            for card in machine.cards:
                partitions.reset_mig(self.root, card)
                card.driver = next(iter(card.takes), card.driver)
                card.open_in = []
                for path in (self.root / SETTINGS_FOLDER).glob(f"{card.nvml.get('uuid')}.*"):
                    path.unlink()
                card.faults = [fault for fault in card.faults if fault in ("overheat", "remap")]
                persistence.forget_card(card)
            if machine.persistence_daemon_root:
                persistence.start_daemon(machine, machine.persistence_daemon_root)

    def _asked_functions(self, machine: SimulatedMachine) -> Iterator[tuple[SimulatedDevice, int]]:
        """Yield each GPU whose sriov_numvfs has been set to a count that the kernel would accept."""
        for card in (card for card in machine.cards if "sriov_totalvfs" in card.sysfs):
            with suppress(OSError, ValueError):
                asked = int((self.root / kernel.device_folder(card) / "sriov_numvfs").read_text())
                have = sum(other.parent == card.address for other in machine.cards)
                if asked != have and 0 in (asked, have) and 0 <= asked <= int(card.sysfs["sriov_totalvfs"]):
                    yield card, asked

    def setting(self, card: SimulatedDevice, name: str) -> str | None:
        """Return the value that `nvidia-smi` last set for `mode` or `timeslice`."""
        return read_text(self.root / SETTINGS_FOLDER / f"{card.nvml['uuid']}.{name}")

    def has_hung(self, function: str) -> bool:
        """Return whether any call of this NVML function has begun to hang."""
        return (self.root / SETTINGS_FOLDER / f"{function}.hung").exists()

    def fault(self, address: str, fault: str) -> None:
        """Inject a fault into a GPU, or heal it with `clear`."""
        with self.change() as machine:
            card = next((card for card in machine.cards if card.address == pci_address(address)), None)
            if not card:
                known = ", ".join(card.address for card in machine.cards)
                raise GpuyardError(f"{self.root} has no GPU at {address}; it has {known or 'none'}")
            _inject(card, fault.strip().lower())


def _inject(card: SimulatedDevice, fault: str) -> None:
    if fault == "clear":
        card.faults.clear()
    elif xid := re.fullmatch(r"xid=([1-9][0-9]{0,2})(?:,gi=([0-9]{1,2})(?:,ci=([0-9]{1,2}))?)?", fault):
        if card.vendor_id != NVIDIA:
            raise GpuyardError(f"{card.address} is not an NVIDIA GPU, and only those raise Xids")
        if len(card.xids) == _MAX_XIDS:
            raise GpuyardError(f"{card.address} has had {_MAX_XIDS} Xids, which is the limit")
        ids = {"xid_gi": xid[2], "xid_ci": xid[3]}
        card.nvml |= {f"{key}.{len(card.xids)}": int(id_) for key, id_ in ids.items() if id_}
        card.xids.append(int(xid[1]))
        if card.xids[-1] in _RESET_XIDS and not xid[2] and "reset" not in card.faults:
            card.faults.append("reset")
    elif fault not in ("lost", "hang", "overheat", "ecc", "remap", "miscompute"):
        raise GpuyardError(
            f"{fault!r} is not a fault; "
            "give lost, hang, xid=N (1 to 999), overheat, ecc, remap, miscompute or clear"
        )
    elif fault in ("ecc", "remap") and "remap_failed" not in card.nvml:
        raise GpuyardError(f"{card.address} does not report errors in its memory")
    elif fault == "hang" and card.driver == "i915":
        raise GpuyardError(
            f"{card.address} is on i915, where a hang shows only in ioctls; those are not simulated"
        )
    elif fault not in card.faults:
        card.faults.append(fault)


def _tree(machine: SimulatedMachine) -> tree.Tree:
    description = json.dumps({"version": VERSION, **asdict(machine)}, indent=1)
    return kernel.tree(machine) | driver.tree(machine) | {_DESCRIPTION: tree.text(description)}
