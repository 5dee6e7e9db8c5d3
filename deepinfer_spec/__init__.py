"""Drafters, and a schedule that verifies as many of their drafts as pay. Start at `plugin.py`."""
