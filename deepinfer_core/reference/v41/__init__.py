"""The twins of the operations in `api/v41`."""
