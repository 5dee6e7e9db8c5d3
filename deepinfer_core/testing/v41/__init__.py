"""The suites of the operations in `api/v41`."""
