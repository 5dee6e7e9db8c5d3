"""The README's plot. `python -m tests.doc_plot` draws it again from the performance page."""

import re

from tests.doc_tables import DOCS

PLOT = DOCS / "plots" / "jobs.png"
ROW = re.compile(r"^\| `\w+` \| (.+?) \| ([\d.]+) \| ([\d.]+) \| ([\d.]+) \|$", re.MULTILINE)


def jobs():
    """Return each job's description, our time, vLLM's time and the published ratio."""
    rows = ROW.findall((DOCS / "performance.md").read_text("utf-8"))
    return [(work, *map(float, figures)) for work, *figures in rows]


def draw():
    from matplotlib.figure import Figure

    work, *_, ratios = zip(*jobs(), strict=True)
    figure = Figure(figsize=(7.6, 2.6), layout="constrained")
    figure.suptitle("Speed over vLLM 0.26: Qwen3-4B's shape, one H200", fontsize=11)
    axes = figure.subplots()
    axes.bar_label(axes.barh(work, ratios, 0.65, color="#2b6cb0"), fmt="%.2fx", padding=5)
    axes.axvline(1, color="#dd7a1f")
    axes.set_xticks([0, 1, 2], ["0", "1 (vLLM)", "2"])
    axes.margins(x=0.14)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    # The file records its figures, so that a test can tell when it is stale.
    figure.savefig(PLOT, metadata={"Description": repr(jobs())})


if __name__ == "__main__":
    draw()
