"""The release's workflows and its packaged chart. They need no cluster, only the sandbox's programs."""

import pytest

from e2e.sandbox import programs
from gpuyard.api.errors import GpuyardError
from hack import release


def test_the_workflows_pass_actionlint():
    programs.install()
    workflows = sorted(programs.PROJECT.glob(".github/workflows/*.yaml"))
    assert len(workflows) == 2
    assert programs.run("actionlint", *workflows, cwd=programs.PROJECT) == ""


def test_a_released_chart_runs_its_own_image_by_digest(tmp_path):
    programs.install()
    packaged = release.package_chart(
        tmp_path, "registry.example:5000/gpuyard", digest := "sha256:" + "a" * 64
    )
    rendered = programs.run("helm", "template", "gpuyard", packaged, "--kube-version=1.34.3")
    images = {line.split()[-1].strip('"') for line in rendered.splitlines() if " image: " in line}
    assert {(image.partition("/gpuyard")[0], image.partition("@")[2]) for image in images} == {
        ("registry.example:5000", digest)
    }


def test_an_image_name_that_would_add_values_is_refused(tmp_path):
    with pytest.raises(GpuyardError, match="not a repository"):
        release.package_chart(tmp_path, 'x"\nagent: {}', "")
