"""Pure models of Kueue's configuration, which the controller and `kubectl gpu doctor` share."""
