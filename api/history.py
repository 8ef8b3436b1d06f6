"""Where `kubectl gpu` asks the controller."""

CONTROLLER = "gpuyard-controller"
"""The name of its Deployment, its account and its Lease."""

PORT = 8082
FIND_PATH = "/v1/find"
TIMELINE_PATH = "/v1/history"
REPORT_PATH = "/v1/report"
HOLDS_PATH = "/v1/holds"
USAGE_PATH = "/v1/usage"
IDLE_PATH = "/v1/idle"
READINGS_PATH = "/v1/readings"
GROUPS = ("namespace", "workload", "pod", "model", "node", "cluster")
SUBJECTS = ("gpu", "chassis", "pod")
