"""Takes the last release's chart and code from Git, for the tests that upgrade from it."""

import tomllib
from pathlib import Path

from e2e.sandbox import commands, images, product_image
from e2e.sandbox.programs import PROJECT
from gpuyard.api.errors import GpuyardError

COMMIT = "9a96605"
REPOSITORY = "registry.example/gpuyard"


def why_unavailable() -> str | None:
    try:
        commands.run("git", "cat-file", "-e", f"{COMMIT}^{{commit}}", cwd=PROJECT)
    except (GpuyardError, OSError):
        return f"the released commit {COMMIT} is not in this checkout; run `git fetch --unshallow` in a clone"
    return None


class LastRelease:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        source = folder / "source"
        source.mkdir()
        commands.run("git", "archive", f"--output={folder}/source.tar", COMMIT, cwd=PROJECT)
        commands.run("tar", "--extract", f"--file={folder}/source.tar", cwd=source)
        self.chart = source / "charts/gpuyard"
        self.python_path = folder / "site-packages"
        """With this first on its path, Python imports only the release's modules as `gpuyard`."""
        package = self.python_path / "gpuyard"
        package.mkdir(parents=True)
        (package / "__init__.py").touch()
        project = tomllib.loads((source / "pyproject.toml").read_text())
        self._entry_points: dict[str, str] = project["project"]["scripts"]
        for name, place in project["tool"]["setuptools"]["package-dir"].items():
            (source / place).rename(package / name.removeprefix("gpuyard."))

    def image(self) -> Path:
        """Return an archive of REPOSITORY:COMMIT, for a node that has loaded today's image.

        It is that image with the release's package in place of ours. A build of its own would take a minute,
        and differ only if a dependency had another version.
        """
        inside = f"opt/gpuyard/lib/python{product_image.python()}/site-packages"
        modules = (path for path in self.python_path.rglob("*") if path.is_file())
        files = {f"{inside}/{path.relative_to(self.python_path)}": path for path in modules}
        # This whiteout hides all that the lower layers have in the folder.
        files = {f"{inside}/gpuyard/.wh..wh..opq": Path("/dev/null")} | files
        for command, entry_point in self._entry_points.items():
            files[f"opt/gpuyard/bin/{command}"] = self._write_script(command, entry_point)
        return images.overlay(product_image.archive(), f"{REPOSITORY}:{COMMIT}", files, (), self._folder)

    def _write_script(self, command: str, entry_point: str) -> Path:
        """Write a command as pip would. Today's commands may import modules that the release lacks."""
        module, _, function = entry_point.partition(":")
        lines = (
            "#!/opt/gpuyard/bin/python",
            f"from {module} import {function}",
            f"raise SystemExit({function}())",
        )
        path = self._folder / command
        path.write_text("\n".join(lines) + "\n")
        return path
