"""Settings and fixtures for all unit tests."""

from hypothesis import HealthCheck, settings

from tests.backend_fixtures import running_kernel, scanner  # noqa: F401
from tests.support.fixtures import discover, gpuyard, real_capture, simulate  # noqa: F401

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
