"""From settings to a running engine. Start reading at `load.py`."""
