"""Reads a job's input, however it was saved, a record at a time. Start at `source.py`."""
