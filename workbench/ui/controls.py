"""The controls that panels share."""

from collections.abc import Iterable
from typing import Any

import ipywidgets as widgets

ROUND_NUMBERS = [digit * 10**power for power in range(8) for digit in (1, 2, 5)]


def slider(label: str, choices: Iterable[Any], value: Any) -> widgets.SelectionSlider:
    """Over `choices` and `value`, with None shown as "auto"."""
    ordered = sorted({*choices, value}, key=lambda choice: (choice is not None, choice))
    options = [("auto" if choice is None else f"{choice:,.10g}", choice) for choice in ordered]
    return widgets.SelectionSlider(
        description=label, options=options, index=ordered.index(value), continuous_update=False
    )


def menu(label: str, choices: Iterable[Any], value: Any) -> widgets.Dropdown:
    """Over `choices` and `value`, which may be a function or an object of the user's."""
    options = [(str(choice).lower(), choice) for choice in choices]
    if value not in [choice for _, choice in options]:
        options.append((value if isinstance(value, str) else "your own", value))
    index = [choice for _, choice in options].index(value)
    return widgets.Dropdown(description=label, options=options, index=index)
