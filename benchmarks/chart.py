"""The medians of the main comparison as bars."""

from matplotlib.figure import Figure


def draw(panels, title, path):
    heights = [len(timings) + 1.5 for timings in panels.values()]
    figure = Figure(figsize=(8, sum(heights) * 0.27 + 0.6), layout="constrained")
    figure.suptitle(f"{title}: median seconds, with the range", fontweight="bold")
    plots = figure.subplots(len(panels), height_ratios=heights)
    for axes, (name, timings) in zip(plots, panels.items(), strict=True):
        peers = sorted(timings, key=timings.median, reverse=True)
        medians = [timings.median(peer) for peer in peers]
        colours = [
            "#2563eb" if "tensorkeep" in peer else "#e5e7eb" if "limit" in peer else "#9ca3af"
            for peer in peers
        ]
        axes.barh(peers, medians, color=colours)
        for row, peer in enumerate(peers):
            axes.plot([min(timings[peer]), max(timings[peer])], [row, row], color="#111827", lw=1)
            axes.text(max(timings[peer]), row, f"  {medians[row]:.2f}", va="center")
        axes.set_title(name, loc="left", fontweight="bold", fontsize=10)
        axes.set_xticks([])
        axes.margins(x=0.1)
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
