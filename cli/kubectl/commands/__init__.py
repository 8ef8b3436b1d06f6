"""One module or package for each command of `kubectl gpu`, named after it and listed in `main.COMMANDS`."""
