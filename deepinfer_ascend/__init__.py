"""Ascend NPUs: the platform, and torch-npu's operators for the ordinary model families."""
