"""`deepinfer batch`: a file of requests or a table in, its answers out.

In reading order: `command.py`, `inputs/`, `rows.py`, `worklist.py`, `job.py` and `outputs/`.
"""
