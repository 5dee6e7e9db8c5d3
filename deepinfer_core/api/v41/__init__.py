"""The operations that only DeepSeek-V4.1 asks of a backend."""
