"""Where `kubectl gpu` asks the controller."""

CONTROLLER = "gpuyard-controller"
"""The name of its Deployment, its account and its Lease."""

PORT = 8082
FIND_PATH = "/v1/find"
TIMELINE_PATH = "/v1/history"
SUBJECTS = ("gpu", "chassis", "pod")
