"""Benchmarks for deepinfer. The interface is `deepinfer bench`; nothing here is for import."""
