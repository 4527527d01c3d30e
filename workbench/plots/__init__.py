"""The matplotlib figures behind each result's plot methods.

These functions take arrays and datasets, and know nothing of the results that call them. A result
imports them on first use, so that `import workbench` does not load matplotlib.
"""
