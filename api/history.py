"""The names, ports and paths of the controller's history, which `kubectl gpu` and the backup pod use too."""

CONTROLLER_NAME = "gpuyard-controller"
"""The name of the controller's Deployment, ServiceAccount and Lease."""

FILE_NAME = "history.db"
BACKUP_PORT = 8083
BACKUP_PATH = "/v1/backup"
"""The controller reaches a backup pod at this port and path."""

PORT = 8082
FIND_PATH = "/v1/find"
TIMELINE_PATH = "/v1/history"
REPORT_PATH = "/v1/report"
HOLDS_PATH = "/v1/holds"
USAGE_PATH = "/v1/usage"
IDLE_PATH = "/v1/idle"
APPLICATION_ERRORS_PATH = "/v1/application-errors"
READINGS_PATH = "/v1/readings"
GROUPS = ("namespace", "workload", "pod", "model", "node", "cluster")
"""What GPU-hours can be grouped by."""
SUBJECTS = ("gpu", "chassis", "pod")
"""What a timeline can be about."""
INCOMPLETE_PREFIX = "Incomplete:"
"""This begins each line that says what an answer may lack."""
