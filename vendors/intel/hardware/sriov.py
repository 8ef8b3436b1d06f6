"""Sets how many SR-IOV virtual functions a GPU has. The driver divides the GPU's resources among them."""

import time
from pathlib import Path

from gpuyard.api.errors import GpuyardError
from gpuyard.vendors.hardware.host import list_names

_POLL_SECONDS = 0.02


def functions(folder: Path) -> tuple[str, ...]:
    """Return the addresses of the GPU's virtual functions.

    This avoids sriov_numvfs, because reading that waits for the device's lock, which a wedged driver holds.
    """
    links = (folder / name for name in list_names(folder) if name.startswith("virtfn"))
    return tuple(sorted(link.resolve().name for link in links))


def provision(folder: Path, wanted: int, seconds: float) -> None:
    """Set the number of virtual functions, blocking until done. The kernel changes it only from or to 0."""
    for count in dict.fromkeys((0, wanted)):
        if len(functions(folder)) == count:
            continue
        try:
            (folder / "sriov_numvfs").write_text(str(count))
        except OSError as error:
            raise GpuyardError(f"cannot write {count} to sriov_numvfs: {error.strerror}") from None
        deadline = time.monotonic() + seconds
        while len(functions(folder)) != count:
            if time.monotonic() > deadline:
                raise GpuyardError(
                    f"after {seconds:g} s it has {len(functions(folder))} virtual functions, not {count}"
                )
            time.sleep(_POLL_SECONDS)
