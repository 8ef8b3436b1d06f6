"""Sets up a controller whose own pods, such as a driver's or a validator's, act on simulated hosts."""

from e2e.sandbox import product_image
from e2e.sandbox.controller_env import NO_NODE
from e2e.suites.maintenance.images import VALIDATOR

HOST_ROOT = "/run/host"
"""Each node has its own /run, so this one path leads to each node's simulated host."""


def enable_node_pods(env):
    env.run_simulated_kernels()
    env.controller.flags += [f"--agent-image={product_image.IMAGE}", f"--host-root={HOST_ROOT}"]


def start_controller(env, *flags, validation=None, **spec):
    """Start the controller, and create a policy that validates with the stand-in image."""
    env.controller.start(*flags)
    validation = {"image": VALIDATOR} | (validation or {})
    env.controller.create_policy(nodeSelector=NO_NODE, validation=validation, **spec)


def add_gpu_node(env, kubelet, gpus, *flags, driver=True, mode="dra", prepare=None):
    """Simulate `gpus` on a kubelet's node and launch an agent there. `prepare` is called before the agent."""
    node = env.add_node(gpus, sandbox=kubelet)
    env.callback(node.delete_slices)
    env.callback(node.wait_for_allocatable, {})
    env.callback(node.set_mode, None)
    env.callback(node.set_unschedulable, None)
    kubelet.space.run("ln", "-sfn", node.host.root, HOST_ROOT)
    if not driver:
        node.remove_driver()
    if prepare:
        prepare(node)
    node.set_mode(mode)
    node.launch_agent(*flags)
    return node
