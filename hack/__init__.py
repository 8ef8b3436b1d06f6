"""Scripts for maintainers. The Makefile runs each as `python -m hack.NAME`."""
