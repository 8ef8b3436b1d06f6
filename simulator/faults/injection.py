"""What describes a kind of fault, and one injection of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from gpuyard.api.errors import GpuyardError
from gpuyard.simulator import kernel_log
from gpuyard.simulator.machine import NVIDIA, LogMessage, SimulatedDevice, SimulatedMachine

Values = range | tuple[str, ...] | type[str] | None
"""What an option takes: a number in a range, one of some words, any text, or nothing."""
PROCESS: Mapping[str, Values] = {"pid": range(1, 2**22 + 1), "name": str}

_MAX_PROCESS_NAME_BYTES = 15


@dataclass
class Injection:
    machine: SimulatedMachine
    card: SimulatedDevice
    name: str
    options: Mapping[str, str]
    """The options as they were given. The fault's own value is under the fault's name."""
    messages: list[LogMessage] = field(default_factory=list)

    def number(self, option: str, default: int = 0) -> int:
        return int(self.options.get(option) or default)

    def value(self, default: int = 1) -> int:
        return self.number(self.name, default)

    def process(self) -> tuple[int, str] | None:
        """Return the ID and the name of the process that caused the fault, if either was given."""
        if not self.options.keys() & PROCESS.keys():
            return None
        name = self.options.get("name", "python3").encode(errors="surrogateescape")
        return self.number("pid", 4242), name[:_MAX_PROCESS_NAME_BYTES].decode(errors="surrogateescape")

    def begin(self, fault: str | None = None, amount: int | None = None) -> None:
        """Give the card a lasting state, which by default has the fault's own name."""
        fault = fault or self.name
        if fault not in self.card.faults:
            self.card.faults.append(fault)
        if amount is not None:
            self.card.amounts[fault] = amount

    def count(self, counter: str, rise: int) -> None:
        self.card.counters[counter] = self.card.counters.get(counter, 0) + rise

    def log(self, text: str, priority: int = kernel_log.WARNING) -> None:
        self.messages.append(LogMessage(text, priority))

    def log_as_driver(self, text: str, priority: int = kernel_log.ERROR) -> None:
        self.messages.append(kernel_log.of_device(self.card.driver, self.card.address, text, priority))

    def require(self, condition: object, otherwise: str) -> None:
        if not condition:
            raise GpuyardError(f"{self.card.address} {otherwise}")

    def require_nvidia(self) -> None:
        self.require(self.card.vendor_id == NVIDIA, f"is not an NVIDIA GPU, and only those have {self.name}")


@dataclass(frozen=True)
class Fault:
    help: str
    inject: Callable[[Injection], None] = Injection.begin
    value: Values = None
    value_is_optional: bool = False
    options: Mapping[str, Values] = field(default_factory=dict)
