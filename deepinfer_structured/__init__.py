"""Structured output: regular expressions, JSON schemas and grammars, enforced or refused.

A constraint is read (`patterns`, `ebnf`, `schema`) into one form, a `language.Term`, in a process
of its own (`worker`). A library in `backends` turns that into token masks.
"""
