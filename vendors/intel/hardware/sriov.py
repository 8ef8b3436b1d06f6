"""Sets how many virtual functions a card has. The driver shares its resources out among them."""

import time
from pathlib import Path

from gpuyard.api.errors import GpuyardError
from gpuyard.vendors.host import list_names

_POLL_SECONDS = 0.02


def functions(folder: Path) -> int:
    """Not from sriov_numvfs: reading that waits for the device's lock, which a wedged driver holds."""
    return sum(name.startswith("virtfn") for name in list_names(folder))


def provision(folder: Path, wanted: int, seconds: float) -> None:
    """It blocks. The kernel changes a count only from or to 0."""
    for count in dict.fromkeys((0, wanted)):
        if functions(folder) == count:
            continue
        try:
            (folder / "sriov_numvfs").write_text(str(count))
        except OSError as error:
            raise GpuyardError(f"cannot write {count} to sriov_numvfs: {error.strerror}") from None
        deadline = time.monotonic() + seconds
        while functions(folder) != count:
            if time.monotonic() > deadline:
                raise GpuyardError(
                    f"after {seconds:g} s it has {functions(folder)} virtual functions, not {count}"
                )
            time.sleep(_POLL_SECONDS)
