"""The terms that a formula may be made of."""

import numbers
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np

from workbench.runtime.errors import WorkbenchError, listing
from workbench.ude.formula import Tree, evaluator, tree_of
from workbench.ude.neural import symmetrised

_CONSTANT: Tree = ("value", 0)
_MOST_GUESSES, _THRESHOLDS = 150, 16


class Candidate(NamedTuple):
    tree: Tree
    """Its values are its inner constants."""
    guesses: np.ndarray = np.empty((1, 0))
    """`(guess, constant)`."""

    @property
    def constants(self) -> int:
        return self.guesses.shape[1]

    @property
    def jumps(self) -> bool:
        return "'sign'" in repr(self.tree)

    def at(self, points: np.ndarray, constants: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return evaluator(np, list(points.T), constants)(self.tree) + np.zeros(len(points))


def candidates_for(
    given: Any, names: Sequence[str], points: np.ndarray, symmetry: str | None
) -> list[Candidate]:
    """`points` are `(point, input)`. Guesses at which a term is not finite there are left out."""
    points = np.vstack([points, -points]) if symmetry else points
    sizes = np.sqrt(np.mean(points**2, axis=0)) + 1e-300
    found = []
    for label, candidate in (
        (("", x) for x in _defaults(points, sizes, symmetry))
        if given is None
        else _users(given, names, sizes)
    ):
        values = (candidate.at(points, guess) for guess in candidate.guesses)
        usable = [bool(x.any()) and bool((np.abs(x) < 1e100).all()) for x in values]
        candidate = candidate._replace(guesses=candidate.guesses[usable])
        if any(usable) and _has_symmetry(candidate, points, symmetry):
            found.append(candidate)
        elif label and any(usable):
            raise WorkbenchError(
                f"The candidate {label} is not {symmetry}, as the network is. Leave it out."
            )
        elif label:
            raise WorkbenchError(
                f"The candidate {label} is zero, or not finite, at the states that the data "
                "visited. Leave it out, or guard it with Abs or Max."
            )
    return found


def renumbered(tree: Tree, first: int) -> Tree:
    name, *arguments = tree
    if name in {"input", "number", "value"}:
        return name, arguments[0] + first * (name == "value")
    return name, *(renumbered(argument, first) for argument in arguments)


def _has_symmetry(candidate: Candidate, points: np.ndarray, symmetry: str | None) -> bool:
    at = partial(candidate.at, constants=candidate.guesses[-1])
    values = at(points)
    return np.allclose(symmetrised(symmetry, at, points), values, 0, 1e-6 * np.abs(values).max())


def _defaults(points: np.ndarray, sizes: np.ndarray, symmetry: str | None) -> Iterator[Candidate]:
    """Every guess scales with its input, so units choose nothing."""
    varying = [i for i, size in enumerate(sizes) if points[:, i].std() > 1e-9 * size]
    yield Candidate(("number", 1))
    for degree in range(1, 4 if len(varying) <= 4 else 3):
        for factors in combinations_with_replacement(varying, degree):
            yield Candidate(
                ("Mul", *(_power(("input", i), n) for i, n in Counter(factors).items()))
            )
    for i in varying:
        x, size, least = ("input", i), sizes[i], points[:, i].min() / sizes[i]
        scaled, levels = ("Mul", _CONSTANT, x), size * np.geomspace(0.1, 4, 7)[:, None]
        rates = np.geomspace(0.3, 5, 6)[:, None] / size
        yield Candidate(("tanh", scaled), np.geomspace(0.5, 30, 9)[:, None] / size)
        yield Candidate(("exp", scaled), np.vstack([-rates, rates]))
        for wave in ("sin", "cos"):
            yield Candidate((wave, scaled), np.arange(0.5, 12, 0.4)[:, None] / size)
        yield from _kinks(x, points[:, i], symmetry)
        if least < -0.02:
            yield from map(Candidate, [("Abs", x), ("sign", x), ("Max", x, ("number", 0))])
            yield from (Candidate(("Mul", ("input", j), ("Abs", x))) for j in varying)
            continue
        yield Candidate(_power(x if least > 0.02 else ("Abs", x), 0.5))
        saturating = "Mul", x, _power(("Add", _CONSTANT, x), -1)
        yield Candidate(saturating, levels)
        yield Candidate(
            ("Mul", _power(x, 2), _power(("Add", _CONSTANT, _power(x, 2)), -1)), levels**2
        )
        yield from (Candidate((*saturating, ("input", j)), levels) for j in varying if j != i)
        if least > 0.02:
            yield Candidate(_power(x, -1))
            yield Candidate(("log", scaled), 1 / levels)


def _kinks(x: Tree, values: np.ndarray, symmetry: str | None) -> Iterator[Candidate]:
    """Terms that set in at a threshold, such as an overflow or a dead zone."""

    def beyond(side: str, tree: Tree) -> Tree:
        return side, ("Add", tree, ("Mul", ("number", -1), _CONSTANT)), ("number", 0)

    if symmetry:
        outside, values = beyond("Max", ("Abs", x)), np.abs(values)
        trees = [outside, ("Mul", ("sign", x), outside)]
    else:
        trees = [beyond("Max", x), beyond("Min", x)]
    thresholds = np.linspace(values.min(), values.max(), _THRESHOLDS + 2)[1:-1, None]
    return (Candidate(tree, thresholds) for tree in trees)


def _power(base: Tree, exponent: float) -> Tree:
    return base if exponent == 1 else ("Pow", base, ("number", exponent))


def _users(given: Any, names: Sequence[str], sizes: np.ndarray) -> Iterator[tuple[str, Candidate]]:
    import sympy

    given = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not given or not all(isinstance(x, sympy.Expr | numbers.Real) for x in given):
        raise WorkbenchError(
            f"candidates must be a list of SymPy expressions in {listing(names)}, got {given!r}. "
            f"Make the symbols with sympy.symbols({' '.join(names)!r})."
        )
    for expression in dict.fromkeys(map(sympy.sympify, given)):
        symbols = sorted({symbol.name for symbol in expression.free_symbols})
        constants = [name for name in symbols if name not in names]
        read = [names.index(name) for name in symbols if name in names]
        if constants and not read:
            raise WorkbenchError(
                f"The candidate {expression} has none of the term's inputs, {listing(names)}. Any "
                "other symbol is a constant to fit. For a constant term, pass 1."
            )
        guesses = _guesses(len(constants), sizes[read])
        yield str(expression), Candidate(tree_of(expression, names, constants), guesses)


def _guesses(constants: int, sizes: np.ndarray) -> np.ndarray:
    """Nothing says what a user's constant is: a rate, a level, a width or an exponent."""
    if not constants:
        return np.empty((1, 0))
    units = np.unique([1, *(sizes[:, None] ** np.array([-2, -1, 1, 2])).ravel()])
    values = np.outer(units, np.geomspace(0.125, 8, 7)).ravel()
    values = np.concatenate([values, -values])
    if constants == 1:
        return values[:, None]
    likelihood = np.where(values > 0, 4, 1)
    rng = np.random.default_rng(0)
    return rng.choice(values, (_MOST_GUESSES, constants), p=likelihood / likelihood.sum())
