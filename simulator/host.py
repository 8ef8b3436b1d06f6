"""A simulated host on disk. Its state is in files, so any process can change it at any time."""

import fcntl
import json
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from pathlib import Path
from typing import Any, Self

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.documents import load_json
from gpuyard.domain.pci import pci_address
from gpuyard.simulator import binding, kernel, kernel_log, maintenance, models, partitions, power, tree
from gpuyard.simulator.faults import lifecycle
from gpuyard.simulator.machine import (
    SETTINGS_FOLDER,
    STATE_FOLDER,
    Defect,
    LogMessage,
    SimulatedDevice,
    SimulatedMachine,
    SimulatedPort,
)
from gpuyard.simulator.nvidia import driver, load, symptoms
from gpuyard.vendors.hardware.host import read_text

VERSION = 2
"""Version 2 only added fields. A host of version 1 opens without the hardware that they describe."""

_DESCRIPTION = f"{STATE_FOLDER}/machine.json"
_LOCK = f"{STATE_FOLDER}/lock"
_OLD_LINKS = f"{STATE_FOLDER}/old-links"
_MAX_BYTES = 16 * 2**20
_MAX_LINES_A_WRITE = 1000
_WRITES_A_SECOND = 100


class SimulatedHost:
    def __init__(self, root: Path) -> None:
        if not (root / _DESCRIPTION).is_file():
            raise GpuyardError(f"{root} is not a simulated host; build one with `gpuyard simulate create`")
        self.root = root

    @classmethod
    def create(cls, root: Path, machine: SimulatedMachine) -> Self:
        if root.exists() and (not root.is_dir() or any(root.iterdir())):
            raise GpuyardError(f"{root} already exists and is not an empty folder")
        tree.update(
            root, {}, _tree(machine) | {kernel_log.PATH: kernel_log.of_boot(machine)}, root / _OLD_LINKS
        )
        return cls(root)

    @property
    def machine(self) -> SimulatedMachine:
        try:
            path = self.root / _DESCRIPTION
            if path.stat().st_size > _MAX_BYTES:
                raise ValueError(f"it is larger than {_MAX_BYTES // 2**20} MiB")
            fields = load_json(path.read_bytes())
            version = fields.pop("version")
            if version not in (1, VERSION):
                raise ValueError(f"it has version {version}")
            return _machine(fields)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise GpuyardError(
                f"cannot read {self.root / _DESCRIPTION} ({error}); build the host anew"
            ) from None

    @contextmanager
    def change(self) -> Iterator[SimulatedMachine]:
        """Yield the machine's description for editing. The host's files are updated when the block ends."""
        with self._locked():
            before = self.machine
            after = deepcopy(before)
            yield after
            for card in after.cards:
                symptoms.count_time_slowed(card)
            files = _tree(after)
            if after.boot_id != before.boot_id:
                files[kernel_log.PATH] = kernel_log.of_boot(after)
            # The driver logs an Xid before NVML's event. Any other line follows the state that it tells of.
            log_first = _is_only_new_xid(before, after)
            if log_first:
                kernel_log.append(self.root, after.unlogged)
            tree.update(self.root, _tree(before), files, self.root / _OLD_LINKS)
            if not log_first:
                kernel_log.append(self.root, after.unlogged)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with (self.root / _LOCK).open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def react(self) -> None:
        """Answer the pending writes to sysfs, as the kernel would, and the requests of stand-in programs.

        Faults that come back after a delay do so here too.
        """
        if requests := maintenance.requests(self.root):
            with self.change() as machine:
                answers = {path: maintenance.answer(self.root, machine, path) for path in requests}
            for path, said in answers.items():
                path.with_suffix(".answer").write_text(f"{said}\n")
        present = self.machine
        if any(lifecycle.due_defects(present)):
            with self.change() as machine:
                for card, defect in list(lifecycle.due_defects(machine)):
                    lifecycle.show_again(machine, card, defect)
        if any(binding.requests(self.root)) or any(self._asked_functions(present)):
            with self.change() as machine:
                for path in list(binding.requests(self.root)):
                    binding.answer(self.root, machine, path, kernel.folders(machine))
                for card, count in list(self._asked_functions(machine)):
                    partitions.set_functions(machine, card, count)

    def reboot(self) -> None:
        with self.change() as machine:
            power.reboot(self.root, machine)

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
        """Inject a fault into a GPU, or heal it with `clear`. faults/table.py has the faults."""
        with self.change() as machine:
            lifecycle.inject(machine, self._card(machine, address), fault)

    def set_load(self, address: str, percent: int, memory_mib: int = 0, start: int | None = None) -> None:
        """Say how busy an NVIDIA GPU is, or its MIG instance that begins at the memory slice `start`."""
        with self.change() as machine:
            load.set_load(self.root, self._card(machine, address), percent, memory_mib, start)

    def swap(self, address: str, other_address: str, other: "SimulatedHost | None" = None) -> None:
        """Exchange the cards in two slots. The second slot is on the host `other`, or else on this one."""
        hosts = {host.root.resolve(): host for host in (self, other or self)}
        with ExitStack() as stack:
            # Every process takes the locks in the same order, so that two swaps cannot wait for each other.
            machines = {root: stack.enter_context(hosts[root].change()) for root in sorted(hosts)}
            here, there = (machines[host.root.resolve()] for host in (self, other or self))
            card, other_card = self._card(here, address), (other or self)._card(there, other_address)
            if card is other_card:
                raise GpuyardError(f"{card.address} cannot be swapped with itself")
            power.require_removable(here, card)
            power.require_removable(there, other_card)
            power.replace_card(self.root, here, card, other_card)
            power.replace_card((other or self).root, there, other_card, card)

    def replace_card(self, address: str, model: str | None = None, seed: str | None = None) -> None:
        """Put a new card in a slot, by default of the old one's model and with a random serial."""
        with self.change() as machine:
            old = self._card(machine, address)
            power.require_removable(machine, old)
            power.replace_card(
                self.root, machine, old, models.new_card(old, model, seed or str(uuid.uuid4()))
            )

    def log(self, text: str, *, from_user: bool = False, count: int = 1, rate: float | None = None) -> None:
        """Write one record to the kernel's log `count` times: at once, or `rate` of them a second."""
        message = LogMessage(text, kernel_log.WARNING + 8 * kernel_log.USER_FACILITY * from_user)
        batch = min(_MAX_LINES_A_WRITE, max(1, int(rate / _WRITES_A_SECOND)) if rate else count)
        began = time.monotonic()
        for written in range(0, count, batch):
            if rate:
                time.sleep(max(0, began + written / rate - time.monotonic()))
            with self._locked():
                kernel_log.append(self.root, [message] * min(batch, count - written))

    def _card(self, machine: SimulatedMachine, address: str) -> SimulatedDevice:
        card = next((card for card in machine.cards if card.address == pci_address(address)), None)
        if not card:
            known = ", ".join(card.address for card in machine.cards)
            raise GpuyardError(f"{self.root} has no GPU at {address}; it has {known or 'none'}")
        return card


def _is_only_new_xid(before: SimulatedMachine, after: SimulatedMachine) -> bool:
    """Return whether a GPU has raised an Xid, with no reboot and no card exchanged or rebound."""
    cards = list(zip(before.cards, after.cards, strict=False))
    is_same_hardware = before.boot_id == after.boot_id and all(a.bindings == b.bindings for a, b in cards)
    return is_same_hardware and any(old.xids != new.xids for old, new in cards)


def _machine(fields: dict[str, Any]) -> SimulatedMachine:
    cards = [
        SimulatedDevice(**card | {"defects": [Defect(**defect) for defect in card.get("defects", ())]})
        for card in fields["cards"]
    ]
    ports = {name: SimulatedPort(**port) for name, port in fields.get("ports", {}).items()}
    fields.update(cards=cards, ports=ports)
    return SimulatedMachine(**fields)


def _tree(machine: SimulatedMachine) -> tree.Tree:
    fields = {"version": VERSION, **vars(machine)}
    del fields["unlogged"]
    description = json.dumps(fields, indent=1, default=vars)
    return (
        kernel.tree(machine)
        | driver.tree(machine)
        | maintenance.tree(machine)
        | {_DESCRIPTION: tree.text(description)}
    )
