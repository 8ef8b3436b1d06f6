"""The stream of device health to the kubelet."""

import logging
from unittest.mock import Mock

from gpuyard.domain.agent_config import AgentConfig
from gpuyard.kubeletplugin.health.kubelet_stream import HealthStream
from gpuyard.kubeletplugin.state import StateStore
from gpuyard.vendors.registry import vendor_profile


def test_only_a_kubelet_that_hangs_up_on_the_stream_is_not_logged_as_an_error(caplog):
    HealthStream(StateStore("node", AgentConfig()), vendor_profile("nvidia")).add_to(Mock())
    for method in ("/v1alpha1.DRAResourceHealth/NodeWatchResources", "/v1.DRAPlugin/NodePrepareResources"):
        message = f"ExecuteBatchError raised in core by servicer method [{method}]"
        logging.getLogger("grpc._cython.cygrpc").error(message)
    assert caplog.messages == [message]
