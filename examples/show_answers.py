"""Print the answers in an output file of `deepinfer batch`: show_answers.py OUTPUT.jsonl"""

import json
import sys
from pathlib import Path

with Path(sys.argv[1]).open(encoding="utf-8") as rows:
    for row in map(json.loads, rows):
        print(f"\n[{row['custom_id']}]")
        if row["error"]:
            print("failed:", row["error"]["message"])
            continue
        for choice in row["response"]["body"]["choices"]:
            print(choice["message"]["content"] if "message" in choice else choice["text"])
