"""Where `kubectl gpu` asks the controller, and where that keeps the history."""

CONTROLLER_NAME = "gpuyard-controller"
"""The name of its Deployment, its account and its Lease."""

FILE_NAME = "history.db"
BACKUP_PORT = 8083
BACKUP_PATH = "/v1/backup"
"""Where the controller reaches a backup pod."""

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
INCOMPLETE_PREFIX = "Incomplete:"
"""This begins each line that says what an answer may lack."""
