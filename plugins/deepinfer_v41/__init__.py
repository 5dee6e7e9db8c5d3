"""DeepSeek-V4.1, in its released format. `model.py` is the place to start reading."""
