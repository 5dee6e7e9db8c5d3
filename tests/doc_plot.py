"""The README's plot. `python -m tests.doc_plot` draws it again from the performance page."""

import re

from tests.doc_tables import DOCS

PLOT = DOCS / "plots" / "jobs.png"
SHAPES = {"Qwen3-4B": "#2b6cb0", "Qwen3-30B-A3B": "#8fb8de"}
ROW = re.compile(r"^\| `\w+` \| ([^|]+) \|((?:[ \d.]+\|){6})$", re.MULTILINE)


def jobs():
    """Return each job's description, and by shape our time, vLLM's and their ratio, or None."""
    found = {}
    for work, row in ROW.findall((DOCS / "performance.md").read_text("utf-8")):
        cells = [cell.strip() for cell in row.split("|")]
        found[work] = [tuple(map(float, c)) if all(c) else None for c in (cells[:3], cells[3:6])]
    return found


def draw():
    from matplotlib.figure import Figure

    figure, table = Figure(figsize=(7.6, 3.4), layout="constrained"), jobs()
    figure.suptitle("Speed over vLLM 0.36 on an H200, with random weights", fontsize=11)
    axes = figure.subplots()
    for index, (shape, colour) in enumerate(SHAPES.items()):
        timed = {place: row[index][2] for place, row in enumerate(table.values()) if row[index]}
        places = [place + 0.4 * index - 0.2 for place in timed]
        bars = axes.barh(places, list(timed.values()), 0.38, color=colour, label=shape)
        axes.bar_label(bars, fmt="%.2fx", padding=5, fontsize=8)
    axes.axvline(1, color="#dd7a1f")
    axes.set_xticks([0, 1, 2], ["0", "1 (vLLM)", "2"])
    axes.set_yticks(range(len(table)), table)
    axes.margins(x=0.14, y=0.02)
    axes.invert_yaxis()
    axes.legend(loc="lower right", frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    # The file records its figures, so that a test can tell when it is stale.
    figure.savefig(PLOT, metadata={"Description": repr(table)})


if __name__ == "__main__":
    draw()
