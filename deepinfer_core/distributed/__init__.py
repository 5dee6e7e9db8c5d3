"""Many devices: the ranks' processes and groups, where experts go, and how prompts are split."""
