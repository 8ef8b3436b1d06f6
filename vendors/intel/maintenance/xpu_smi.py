"""The commands that flash and reset Intel's cards, and the Module that loads an out-of-tree driver."""

import shlex

from gpuyard.api.gpufirmwareupdate.crd import FirmwareSpec

CONTENT, STAGING = "/fwupdate", "/update"

# xpu-smi 2.0.0 reads the PCI address of an AMC reset as a number, and so resets card 0. The release that
# mends this is not known, so the script asks to reset the host bridge, and declines: only such an xpu-smi
# offers to do it. It is still right where the GPU is the only one with an AMC. $1 is the GPU's address.
_AMC_CHECK = """\
command -v xpu-smi >/dev/null || { echo this image has no xpu-smi; exit 1; }
if echo no | xpu-smi amc --gpureset -d 0000:00:00.0 2>&1 | grep -q 'will reset'; then
    xpu-smi amc --sensor -d 1 -s 1 2>&1 | grep -q 'range is 0 to 0' &&
        xpu-smi amc --sensor -d "$1" -s 1 >/dev/null 2>&1 || {
        echo "this xpu-smi reads $1 as a card's number, as 2.0.0 does, and could reset another card;" \\
            "use a later xpu-smi, or the type slot or sbr"
        exit 1
    }
fi
"""


def flash_command(spec: FirmwareSpec) -> list[str]:
    """The script comes with the content."""
    runs = (
        ["sh", f"{STAGING}/update.sh", spec.pci_device_id, f.type, f"{STAGING}/{f.filename}"]
        for f in spec.content.files
    )
    return ["sh", "-c", " && ".join([*map(shlex.join, runs), "echo '##COMPLETED##'"])]


def recovery_command(type_: str, slot: str, file: str | None) -> list[str]:
    """A reset that the platform cannot do still exits with 0."""
    return {
        "slot": ["xpu-smi", "config", "-d", slot, "--coldreset", "--force-reset-gpus"],
        "amc": ["sh", "-c", f'{_AMC_CHECK}xpu-smi amc --gpureset -d "$1" -y', "sh", slot],
        "sbr": ["xpu-smi", "config", "-d", slot, "--reset"],
        "reflash": ["xpu-smi", "updatefw", "-y", "-d", slot, "-t", "FDO", "-f", f"{STAGING}/{file}"],
    }[type_]


def amc_check_command(slot: str) -> list[str]:
    """It fails if an AMC reset could hit another card than this one, and resets nothing."""
    return ["sh", "-c", _AMC_CHECK, "sh", slot]
