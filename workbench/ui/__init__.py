"""Live panels for JupyterLab, and the plots behind each result's `.plot()`."""

from workbench.ui.fitting import fit_panel
from workbench.ui.panel import Panel

__all__ = ["Panel", "fit_panel"]
