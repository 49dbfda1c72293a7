"""A run of the standard workloads, as a picture."""

import io
import textwrap
from pathlib import Path

from matplotlib.figure import Figure

from envloom.bench.contestants import ENTRANTS
from envloom.bench.results import Results, caption, format_rate
from envloom.shared.file_writer import write_file

# EnvPool's C++ envs can be ten times past the limit, which would flatten every other bar.
_AXIS_END = 1.25


def save_plot(run: Results, path: Path) -> None:
    """A panel per workload and a bar per contestant, with its quartiles."""
    names = run.entrants
    columns = min(len(run.results), 4)
    rows = -(-len(run.results) // columns)
    size = (2 + 2.8 * columns, 0.8 + rows * (0.9 + 0.25 * len(names)))
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(rows, columns, sharey=True, squeeze=False).ravel()
    for panel in panels[len(run.results) :]:
        panel.remove()
    for panel, result in zip(panels, run.results, strict=False):
        for row, name in enumerate(names):
            outcome = result.outcomes[name]
            if outcome.score is None:
                panel.text(0.02, row, outcome.status, va="center", fontsize=8, color="#777777")
                continue
            ratio, (low, high) = outcome.score.ratio, outcome.score.quartiles
            panel.barh(row, ratio, color="#6cb2e8" if name.startswith("envloom") else "#cccccc")
            panel.plot([low, high], [row, row], color="#333333", linewidth=1)
            label = f"{ratio:.2f}" + (" →" if ratio > _AXIS_END else "")
            at = 0.02 if low > 0.3 else high + 0.02
            panel.text(at, row, label, va="center", fontsize=8)
        panel.axvline(1, color="#333333", linewidth=0.8, linestyle="--")
        panel.set_xlim(0, _AXIS_END)
        panel.set_ylim(len(names) - 0.5, -0.5)
        panel.set_yticks(range(len(names)), [ENTRANTS[name].title for name in names])
        limit = format_rate(result.limit_steps_per_second)
        panel.set_title(f"{result.workload}\nlimit: {limit} steps/s", fontsize=10)
        panel.spines[["top", "right"]].set_visible(False)
    footer = textwrap.fill(f"Share of the limit. {caption(run)}", int(size[0] * 14))
    figure.supxlabel(footer, fontsize=8)
    picture = io.BytesIO()
    figure.savefig(picture, dpi=120, format=path.suffix[1:].lower())
    write_file(path, [picture.getbuffer()], private=False)
