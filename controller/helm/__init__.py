"""The work of the Jobs that the chart runs before an upgrade and before an uninstall."""
