"""The runs that a panel keeps: their table, their export and their code."""

import itertools
import numbers
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import Any

import ipywidgets as widgets
import pandas as pd

from workbench.runtime.display import as_table
from workbench.runtime.errors import FileError, WorkbenchError
from workbench.ui.controls import button
from workbench.ui.worker import Timeline


class LiveChanges(dict[int, dict[str, Any]]):
    """Each change is filed under the step at which the job comes to ask for it."""

    def __init__(self) -> None:
        self._waiting: dict[str, Any] = {}
        self._lock = threading.Lock()

    def request(self, name: str, value: Any) -> None:
        with self._lock:
            self._waiting[name] = value

    def get(self, step: int, default: Any = None) -> Any:
        with self._lock:
            if self._waiting:
                self[step], self._waiting = super().get(step, {}) | self._waiting, {}
        return super().get(step, default)


@dataclass
class Run:
    """It holds no result, since results can be large."""

    number: int
    settings: dict[str, Any]
    changes: LiveChanges = field(default_factory=LiveChanges)
    timeline: Timeline = field(default_factory=Timeline)
    stopped_at: int | None = None
    outcome: dict[str, Any] = field(default_factory=dict)
    """Empty until it has ended."""

    @property
    def present_settings(self) -> dict[str, Any]:
        changed = (item for _, change in sorted(self.changes.items()) for item in change.items())
        return self.settings | dict(changed)


class Runs:
    def __init__(
        self, describe: Callable[[Run], dict[str, Any]], script: Callable[[Run], str] | None
    ) -> None:
        """`describe` gives a run's settings as its controls show them."""
        self.all: list[Run] = []
        self._describe, self._script = describe, script
        self.overlay = widgets.Checkbox(True, description="Overlay earlier runs", indent=False)
        self._table, self._code, self._said = widgets.HTML(), widgets.HTML(), widgets.HTML()
        self._chosen = widgets.Dropdown(
            description="Python for run", style={"description_width": "8em"}
        )
        self._chosen.observe(lambda _: self._show_code(), "value")
        export = widgets.HBox(
            [self.overlay, button("Export", "download", self._export), self._said]
        )
        parts = [self._table, export, *[self._chosen, self._code] * bool(script)]
        self.widget = widgets.Accordion([widgets.VBox(parts)], titles=["Runs"])

    def ended(self) -> None:
        table = self.table()
        alike = [
            x
            for x in self._describe(self.all[0])
            if table[x].astype(str).nunique(dropna=False) == 1
        ]
        self._table.value = as_table(table.drop(columns=alike))  # So that the results are in view.
        self.widget.titles = [f"Runs ({len(self.all)})"]
        self._chosen.options = [run.number for run in self.all]
        self._chosen.value = self.all[-1].number

    def table(self) -> pd.DataFrame:
        ended = [run for run in self.all if run.outcome]
        return pd.DataFrame([{"run": x.number} | self._describe(x) | x.outcome for x in ended])

    def export(self, path: Any) -> None:
        table = self.table().map(_as_text).rename(columns=_as_text)
        try:
            table.to_csv(Path(path).expanduser(), index=False, encoding="utf-8-sig")
        except OSError as error:
            raise FileError(f"{path} cannot be written: {error}.") from None

    def code(self, number: int | None) -> str:
        if self._script is None:
            raise WorkbenchError("This panel was made without a script, so it has no code to give.")
        if number is not None and number not in range(1, len(self.all) + 1):
            raise WorkbenchError(f"run must be from 1 to {len(self.all)}, got {number!r}.")
        return self._script(self.all[(number or 0) - 1])

    def _export(self) -> None:
        names = (Path(f"runs-{number}.csv") for number in itertools.count(1))
        path = next(name for name in names if not name.exists())
        try:
            self.export(path)
        except FileError as error:
            self._said.value = escape(str(error))
        else:
            self._said.value = f"Saved as {path}"

    def _show_code(self) -> None:
        if self._script and self._chosen.value:
            self._code.value = code_box(self.code(self._chosen.value))


def code_box(code: str) -> str:
    """One click selects all of it."""
    style = "user-select:all;white-space:pre-wrap;line-height:1.4;padding:6px;"
    style += "background:var(--jp-cell-editor-background)"
    return f'<pre class="workbench-code" style="{style}">{escape(code)}</pre>'


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run a cell that begins like a formula."""
    is_formula = not isinstance(cell, numbers.Number) and str(cell).lstrip(" ").startswith(
        tuple("=+-@\t\r")
    )
    return f"'{cell}" if is_formula else cell
