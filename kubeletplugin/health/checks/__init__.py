"""The periodic checks of a GPU's hardware and of its links, one module for each subject."""
