"""JSON Schema, draft 2020-12.

The libraries' own converters accept keywords and then skip them, so we translate schemas ourselves.
Each step may leave out valid documents but never lets in an invalid one.
"""
