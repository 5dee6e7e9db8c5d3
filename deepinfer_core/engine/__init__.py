"""The step: schedule, run, record. Start reading at `engine.py`."""
