"""Routed experts that do not fit the device: on the host, or in the checkpoint's files."""
