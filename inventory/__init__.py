"""The history of each GPU, the export of GPU serials, and the replacement for gpuid."""
