"""The model families, apart from DeepSeek-V4.1."""
