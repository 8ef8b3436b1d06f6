"""What `kubectl gpu doctor` makes of the release of Kueue that is running."""

import pytest

from e2e.sandbox.names import NVIDIA_GPU
from gpuyard.cli.kubectl.commands.doctor import kueue as doctor


@pytest.mark.parametrize(
    ("tag", "gate", "uncovered", "fails"),
    [
        ("v0.18.3", None, [NVIDIA_GPU], True),
        ("v0.18.3", None, [], False),
        ("v0.18.3", "true", [NVIDIA_GPU], False),
        ("v0.19.2", None, [NVIDIA_GPU], False),
        ("v0.19.2", "false", [NVIDIA_GPU], True),
        ("latest", None, [NVIDIA_GPU], False),
    ],
)
def test_doctor_fails_a_kueue_that_would_never_admit_an_extended_resource(tag, gate, uncovered, fails):
    text = f"featureGates:\n  KueueDRAIntegrationExtendedResource: {gate}" if gate else ""
    stored = {"metadata": {"name": "config", "namespace": "kueue"}, "data": {"file": text}}
    spec = {"volumes": [{"configMap": {"name": "config"}}], "containers": [{"image": f"kueue:{tag}"}]}
    pod = {"spec": spec, "status": {"containerStatuses": [{"state": {"running": {"startedAt": "2026"}}}]}}
    findings = list(doctor.check_running_kueue([pod], stored, uncovered))
    assert [NVIDIA_GPU in finding.message for finding in findings] == ([True] if fails else [])
