"""Writes results as they finish, and makes any other kind of output from them at the end."""
