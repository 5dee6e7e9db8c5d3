from pathlib import Path

V41 = Path(__file__).parents[1] / "data/deepseek_v41/tiny"
