"""Live panels for JupyterLab."""

from workbench.ui.deconvolution import deconvolve_panel
from workbench.ui.descent import descent_panel
from workbench.ui.discovery import discover_panel
from workbench.ui.ensemble import ensemble_panel
from workbench.ui.equations import equation_panel
from workbench.ui.fitting import fit_panel
from workbench.ui.images import compare
from workbench.ui.lattice import lattice_panel
from workbench.ui.notebook import prepare
from workbench.ui.panel import Panel
from workbench.ui.sphere import sphere_panel
from workbench.ui.table_form import TableForm

__all__ = [
    "Panel",
    "TableForm",
    "compare",
    "deconvolve_panel",
    "descent_panel",
    "discover_panel",
    "ensemble_panel",
    "equation_panel",
    "fit_panel",
    "lattice_panel",
    "prepare",
    "sphere_panel",
]
