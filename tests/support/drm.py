"""Compiles a library for LD_PRELOAD that answers the DRM ioctls in place of the kernel."""

from pathlib import Path

from e2e.sandbox import programs


def compile_driver(folder, *extra_sources):
    programs.install()
    (folder / "drm").symlink_to(programs.DEBIAN / "usr/include/drm")
    source = Path(__file__).with_name("drm_driver.c")
    programs.run("cc", "-shared", "-fPIC", "-I", folder, "-o", folder / "driver.so", source, *extra_sources)
    return folder / "driver.so"
