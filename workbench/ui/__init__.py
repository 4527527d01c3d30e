"""Live panels for JupyterLab, and the plots behind each result's `.plot()`."""

from workbench.ui.deconvolution import deconvolve_panel
from workbench.ui.descent import descent_panel
from workbench.ui.ensemble import ensemble_panel
from workbench.ui.fitting import fit_panel
from workbench.ui.images import compare
from workbench.ui.panel import Panel
from workbench.ui.sphere import sphere_panel

__all__ = [
    "Panel",
    "compare",
    "deconvolve_panel",
    "descent_panel",
    "ensemble_panel",
    "fit_panel",
    "sphere_panel",
]
