"""Choose a file, and give its columns their roles."""

import os
from html import escape
from pathlib import Path
from typing import Any

import ipywidgets as widgets
from IPython.display import display

from workbench.data.dataset import Dataset
from workbench.data.reading.columns import Arrays, Wanted, position_of
from workbench.data.reading.folders import files_of
from workbench.data.reading.formats import opened
from workbench.data.table import checked_role, read_table
from workbench.runtime.errors import DataError, WorkbenchError
from workbench.runtime.events import collected_warnings
from workbench.ui import cells
from workbench.ui.controls import Menu, message
from workbench.ui.runs import code_box
from workbench.ui.scripts import call

_ROLES = {"unused": None, "time": "time", "series": "series"}
_ROLES |= {"observed": "observed", "input": "inputs", "constant": "constants"}
_MOST_COLUMNS, _MOST_FILES = 40, 200
_LABELLED = {"style": {"description_width": "8em"}, "continuous_update": False}


class TableForm:
    """`options` are those of `read_table`, and set where the form starts. `.data` is its dataset.

    The file may be typed or picked from a list. The form shows what was understood, or why not.
    """

    def __init__(self, source: str | os.PathLike[str] = "", **options: Any) -> None:
        self._first = {role: options.pop(role, None) for role in filter(None, _ROLES.values())}
        dt, kind = options.pop("dt", None), options.get("interpolation")
        if isinstance(kind, str):
            del options["interpolation"]
        self._options, self._columns = options, list[tuple[str | int, Any, Any]]()
        self.file = widgets.Combobox(
            os.fspath(source),
            options=_nearby(source),
            description="File",
            layout={"width": "50em"},
            **_LABELLED,
        )
        self.dt = widgets.FloatText(dt or 1, description="Interval, dt", **_LABELLED)
        self.interpolation = widgets.Dropdown(
            options=["guess", "hold", "linear", "cubic"],
            value=kind if isinstance(kind, str) else "guess",
            description="Inputs are",
            style=_LABELLED["style"],
        )
        self._rows, self._outcome = widgets.VBox(), widgets.HTML()
        parts = [self.file, self._rows, widgets.HBox([self.dt, self.interpolation]), self._outcome]
        self.widget = widgets.VBox(parts, layout={"max_width": "780px"})
        self._data: Dataset | WorkbenchError
        self._open(keeping=False)
        self.file.observe(lambda _: self._open(keeping=True), "value")
        for control in (self.dt, self.interpolation):
            control.observe(lambda _: self._read(), "value")
        self._shown_in = cells.current_execution()
        if cells.in_notebook():
            display(self.widget)

    @property
    def data(self) -> Dataset:
        if isinstance(self._data, WorkbenchError):
            raise self._data
        return self._data

    @property
    def roles(self) -> dict[str | int, widgets.Dropdown]:
        """Each column's menu."""
        return {column: role for column, role, _ in self._columns}

    def _ipython_display_(self) -> None:
        if cells.current_execution() != self._shown_in:
            display(self.widget)

    def _open(self, keeping: bool) -> None:
        """Columns keep their roles in another file that has them too."""
        wanted = (self._chosen() if self._columns else None) if keeping else None
        self._first, self._columns, rows = wanted or self._first, [], []
        try:
            if not self.file.value.strip():
                raise DataError("Choose a file, a folder or a pattern such as runs/*.csv.")
            labels, samples = _preview(self.file.value.strip(), self._options.get("sheet"))
            assigned = _assigned(self._first, labels, len(samples), strict=not keeping)
        except WorkbenchError as error:
            self._rows.children = ()
            return self._refuse(error)
        for place, sample in enumerate(samples):
            label = labels[place] if place < len(labels) else ""
            role, name = assigned.get(place, (None, label or f"column{place}"))
            if place >= _MOST_COLUMNS and role is None:
                continue
            menu = Menu(options=list(_ROLES.items()), layout={"width": "9em"})
            menu.value = role
            text = widgets.Text(name, description="named", continuous_update=False)
            for control in (menu, text):
                control.observe(lambda _: self._read(), "value")
            self._columns.append(
                (label if label and labels.count(label) == 1 else place, menu, text)
            )
            heading = f"<b>{escape(label or f'column {place}')}</b> {escape(sample)}"
            rows.append(widgets.HBox([widgets.HTML(heading, layout={"width": "22em"}), menu, text]))
        self._rows.children = rows
        return self._read()

    def _chosen(self) -> dict[str, Any]:
        chosen: dict[str, Any] = {}
        for column, menu, text in self._columns:
            if menu.value in {"time", "series"}:
                chosen.setdefault(menu.value, column)
            elif menu.value:
                chosen.setdefault(menu.value, {})[text.value.strip()] = column
        return chosen

    def _read(self) -> None:
        chosen, kind = self._chosen(), self.interpolation.value
        self.dt.disabled, self.interpolation.disabled = "time" in chosen, "inputs" not in chosen
        for _, menu, text in self._columns:
            text.layout.visibility = (
                "hidden" if menu.value in {None, "time", "series"} else "visible"
            )
        options = chosen | ({} if "time" in chosen else {"dt": self.dt.value}) | self._options
        options |= {"interpolation": kind} if kind != "guess" and "inputs" in chosen else {}
        try:
            used = sum(len(x) if isinstance(x, dict) else 1 for x in chosen.values())
            if used < sum(menu.value is not None for _, menu, _ in self._columns):
                raise DataError("Two columns have one name, or are both the time or the series.")
            if "observed" not in chosen:
                raise DataError("Mark at least one column as observed.")
            with collected_warnings() as warnings:
                self._data = read_table(self.file.value.strip(), **options)
        except WorkbenchError as error:
            return self._refuse(error)
        code = call("wb.read_table", repr(self.file.value.strip()), **options)
        said = "".join(message("warn", escape(text)) for text in warnings)
        self._outcome.value = said + self._data._repr_html_() + code_box(f"data = {code}")
        return None

    def _refuse(self, error: WorkbenchError) -> None:
        self._data, self._outcome.value = error, message("error", escape(str(error)))


def _nearby(source: Any) -> list[str]:
    paths: list[Path] = []
    for folder in dict.fromkeys([Path(source).parent, Path()]):
        try:
            paths += files_of(folder).paths
        except (DataError, OSError):
            continue
    return list(map(str, paths[:_MOST_FILES]))


def _preview(source: str, sheet: Any) -> tuple[list[str], list[str]]:
    """The columns' names, and the first values of each."""
    found = opened(files_of(source).paths[0], Wanted([], sheet=sheet))
    if isinstance(found, Arrays):
        columns = [list(found.column(place)[:2]) for place in range(found.width)]
        labels = list(map(str, found.header[: found.width]))
    else:
        first = [row + [""] * found.rows.width for _, row in found.rows.sample[:2]]
        columns = [[row[place] for row in first] for place in range(found.rows.width)]
        labels = found.rows.labels()
    if not columns:
        raise DataError(f"{source} holds no table.")
    return labels, [", ".join(str(x).strip()[:12] for x in values) + ", …" for values in columns]


def _assigned(
    roles: dict[str, Any], labels: list[str], width: int, strict: bool
) -> dict[int, tuple[str, str]]:
    assigned = {}
    for role, given in roles.items():
        columns = {role: given} if role in {"time", "series"} else checked_role(role, given)
        for name, column in columns.items() if given is not None else ():
            try:
                assigned[position_of(column, labels, width, "The file") % width] = role, name
            except DataError:
                if strict:
                    raise
    return assigned
