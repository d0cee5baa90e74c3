"""Colours, type and assets. `assets/styles/` styles the dashboard's own markup."""

from importlib.resources import files
from typing import Any

# Each colour is legible on both the light and the dark background.
PALETTE = (
    "#6c6ff0",
    "#14b8a6",
    "#f59e0b",
    "#ec5f9c",
    "#38a3f1",
    "#84b818",
    "#b073f0",
    "#f2703f",
)
GOOD, WARN = PALETTE[1:3]
BAD = "#ef4458"
MUTED = "#8a91a8"

THEME: dict[str, Any] = {
    "theme.baseFontSize": 15,
    "theme.baseRadius": "0.55rem",
    "theme.paddingTop": "1.4rem",
    "theme.paddingBottom": "3rem",
    "theme.showWidgetBorder": True,
    "theme.chartCategoricalColors": list(PALETTE),
    "theme.light.primaryColor": "#5558e6",
    "theme.light.backgroundColor": "#ffffff",
    "theme.light.secondaryBackgroundColor": "#f5f6fa",
    "theme.light.textColor": "#1c2030",
    "theme.light.borderColor": "#e1e4ee",
    "theme.light.greenColor": "#0b7d64",
    "theme.dark.greenColor": "#45d3b0",
    "theme.dark.primaryColor": "#7679f3",
    "theme.dark.backgroundColor": "#0f1219",
    "theme.dark.secondaryBackgroundColor": "#191d29",
    "theme.dark.textColor": "#e4e7f0",
    "theme.dark.borderColor": "#2a3042",
}


def asset(name: str) -> str:
    return (files(__package__) / "assets" / name).read_text("utf-8")


def bundle(folder: str) -> str:
    """All the assets in a folder, one after another."""
    names = sorted(each.name for each in (files(__package__) / "assets" / folder).iterdir())
    return "".join(asset(f"{folder}/{name}") for name in names)
