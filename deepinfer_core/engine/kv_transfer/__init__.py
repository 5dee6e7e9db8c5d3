"""Moves the KV cache to a cache store or to another engine, and back."""
