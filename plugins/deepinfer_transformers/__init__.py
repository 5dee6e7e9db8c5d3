"""Runs a decoder that has no native family, from its definition in transformers.

Each token of a step goes through that definition as a sequence of its own, with its position. So
tokens meet only in attention, which is ours, and one request can never reach another.

In reading order: definition, trace, names, layers, attention, model, check, architecture.
"""
