"""Finds a checkpoint, on disk or on the Hub, and reads its tensors."""
