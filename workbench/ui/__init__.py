"""Live panels for JupyterLab, and the plots behind each result's `.plot()`."""

from workbench.ui.descent import descent_panel
from workbench.ui.ensemble import ensemble_panel
from workbench.ui.fitting import fit_panel
from workbench.ui.panel import Panel
from workbench.ui.sphere import sphere_panel

__all__ = ["Panel", "descent_panel", "ensemble_panel", "fit_panel", "sphere_panel"]
