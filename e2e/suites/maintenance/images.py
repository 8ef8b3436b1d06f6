"""Stand-ins for the vendors' images. They take the real arguments and mounts, and act on the simulator."""

import hashlib
from pathlib import Path

from e2e.sandbox import product_image, programs
from e2e.sandbox.images import Image, overlay
from tests.support.drm import compile_driver

SOURCES = Path(__file__).with_name("standins")
REPOSITORY = "vendor.test/nvidia"
OLD, NEW, BROKEN = "570.86.15", "580.105.08", "580.broken"
XPU_SMI = Image("vendor.test/xpu-smi:1", {"bin/xpu-smi": SOURCES / "xpu-smi"})
TOOLKIT = Image("vendor.test/toolkit:1", {"bin/toolkit": SOURCES / "toolkit"}, ["toolkit"])
VALIDATOR = "vendor.test/validator:1"
FIRMWARE = "DG02_2.2353"
CHECKSUM = f"sha256:{hashlib.sha256(FIRMWARE.encode()).hexdigest()}"


def load_drivers(node, os="ubuntu24.04", versions=(OLD, NEW, BROKEN)):
    for version in versions:
        path = node.folder / "version"
        path.write_text(f"{version}\n")
        scripts = ("nvidia-driver", "nvidia-smi", "bash", "ask-kernel")
        files = {f"bin/{name}": SOURCES / name for name in scripts}
        files |= {"version": path, "drivers/installer.run": path}
        node.load_image(Image(f"{REPOSITORY}/driver:{version}-{os}", files))


def load_firmware(node):
    """Load the updater and the firmware's image, and return that image's name with its digest."""
    path = node.folder / "gfx.bin"
    path.write_text(FIRMWARE)
    files = {"fwupdate/update.sh": SOURCES / "update.sh", "fwupdate/gfx.bin": path}
    node.load_image(XPU_SMI)
    content = Image("vendor.test/firmware:1", files)
    node.load_image(content)
    digest = node.ctr("images", "list", f"name=={content.name}").splitlines()[1].split()[2]
    pinned = f"vendor.test/firmware@{digest}"
    node.ctr("images", "tag", "--force", content.name, pinned)
    return pinned


def load_ours(node):
    """Load our image, and a validator image that adds a stand-in for Intel's render nodes to it."""
    base = product_image.archive()
    node.ctr("images", "import", base)
    library = compile_driver(node.folder, SOURCES / "render_nodes.c")
    environment = ["LD_PRELOAD=/drm.so", "REGION_MIB=7124"]
    node.ctr(
        "images",
        "import",
        overlay(base, VALIDATOR, {"drm.so": library}, environment, node.folder),
    )


def compile_verbs(folder):
    programs.run("cc", "-shared", "-fPIC", "-o", folder / "libibverbs.so.1", SOURCES / "verbs.c")
