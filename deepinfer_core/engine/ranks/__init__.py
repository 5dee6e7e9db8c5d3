"""One engine over several processes. Start reading at `ranked.py`."""
