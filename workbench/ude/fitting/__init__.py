"""The engine behind `fit`, `predict`, the error bars and `discover`.

docs/how-the-fit-works.md maps each idea to its file.
"""
