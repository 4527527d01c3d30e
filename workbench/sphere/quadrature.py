"""Choose the quadrature nodes that a weight function needs, and compute their weights."""

import dataclasses
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from workbench.runtime.background import stop_if_asked
from workbench.runtime.display import Summarised, Summary
from workbench.runtime.memory import Budget
from workbench.runtime.tracers import being_compiled, is_traced
from workbench.sphere.grid import Angles, Grid, QuadratureErrors
from workbench.sphere.host import frozen, known, namespace
from workbench.sphere.rules import (
    Band,
    GaussKronrod,
    GaussLegendre,
    GaussLegendreInAngle,
    Rule,
    with_poles,
)
from workbench.sphere.verdict import Verdict, usable_tolerance
from workbench.sphere.weight import Weight

_MOST_ROUNDS = 200
_MOST_POINTS = 2**22


class Quadrature(Summarised, eqx.Module):
    """The nodes that serve every entry of a kernel, with the weight folded in."""

    theta: Any
    phi: Any
    """One angle, if the weight does not read φ."""
    weights: Any
    """`(theta, phi)`: the weight, times the solid angle of each node, over `exp(log_scale)`."""
    log_scale: Any
    error: Any
    """An estimate, relative to the integral of |weight| times the harmonics' peak product."""

    @property
    def nodes(self) -> int | tuple[int, int]:
        """The counts, as `Kernel` takes them. With edges, Gauss-Legendre takes one piece's."""
        in_theta, in_phi = self.weights.shape[-2:]
        return in_theta if in_phi == 1 else (in_theta, in_phi)

    def _summary(self) -> Summary:
        in_theta, in_phi = self.weights.shape[-2:]
        nodes = f"{in_theta:,} in theta" + f", {in_phi:,} in phi" * (in_phi > 1)
        traced = is_traced(self.error)
        error = "traced" if traced else f"{np.max(self.error):.1g}"
        return Summary("Quadrature", [("nodes", nodes), ("error estimate", error)])


class QuadratureSettings(NamedTuple):
    """The user's settings. None means that it is chosen from the weight."""

    band: Band
    rule: type[Rule]
    in_theta: int | None
    in_phi: int | None
    tolerance: float | None

    def rules(self, compiled: bool, arcs: bool = False) -> list[Rule]:
        """`arcs` says whether φ has edges."""
        rule = GaussLegendreInAngle if arcs and self.rule is GaussLegendre else self.rule
        if self.in_theta:
            return [rule(self.in_theta)]
        extras = [rule.FIXED_EXTRA] if compiled else rule.EXTRAS
        return [rule.beyond(self.band, extra) for extra in extras]

    def azimuths(self, compiled: bool, arcs: bool) -> list[int]:
        if self.in_phi:
            return [self.in_phi]
        extras = [GaussLegendre.FIXED_EXTRA] if compiled else GaussLegendre.EXTRAS
        winding = self.band.winding
        return [math.ceil(winding * np.pi / 2) + x if arcs else winding + 2 * x for x in extras]


def weigh(request: QuadratureSettings, weight: Weight, edges: Angles, budget: Budget) -> Quadrature:
    phi = edges.phi % (2 * np.pi) if weight.reads_phi else np.empty(0)
    edges, compiled = Angles(*(namespace(x).sort(x) for x in (edges.theta, phi))), being_compiled()
    still = Angles(*map(frozen, edges))
    tolerance = usable_tolerance(request.tolerance, request.band)
    grid, breaks, errors = _search(request, weight, still, tolerance, compiled, budget)
    verdict = Verdict(grid, tolerance, grid.nodes(edges), fixed=compiled or bool(request.in_theta))
    one = verdict.on_errors(errors, 0) * verdict.on_derivatives(weight, breaks, edges)
    polar = breaks.theta
    if is_traced(edges.theta):
        # Zero, but with the derivative that carries the nodes along with the edges.
        moved = with_poles(edges.theta - still.theta, 0)
        polar = polar + jnp.interp(polar, with_poles(still.theta, np.pi), moved)
    theta, phi, solid = grid.measure(Angles(polar, edges.phi))
    log_scale = weight.log_scale(theta, phi)
    weights = weight.values(theta, phi, log_scale) * (solid * one)
    return Quadrature(theta, phi, weights, log_scale, errors.total)


def _search(
    request: QuadratureSettings,
    weight: Weight,
    edges: Angles,
    tolerance: float,
    compiled: bool,
    budget: Budget,
) -> tuple[Grid, Angles, QuadratureErrors]:
    """Add nodes until the weight is resolved, and its first two derivatives if it is traced."""
    places, weight = weight.traced, weight.frozen()
    order, arcs = 2 if places else 0, len(edges.phi) > 0
    rules = iter(request.rules(compiled, arcs))
    azimuths = iter(request.azimuths(compiled, arcs) if weight.reads_phi else [1])
    grid, before = Grid(next(rules), request.band, next(azimuths)), math.inf

    def require(grid: Grid, what: str, fix: str) -> None:
        needed = (order + 1) * grid.memory(edges, weight.numbers_per_point)
        budget.require(needed, what, fix, ample=math.inf)  # The rest depends on the nodes found.

    require(grid, "Evaluating the weight", "Use fewer nodes, or a smaller network.")
    while True:
        stop_if_asked()
        breaks = Angles(grid.rule.first_breaks(grid.band, edges.theta), edges.phi)
        if isinstance(grid.rule, GaussKronrod):
            goal = usable_tolerance(None, grid.band) if tolerance == math.inf else tolerance
            breaks = _adapted(grid, weight, breaks, places, order, goal / 2, compiled)
        errors = grid.errors(weight, breaks, places, order)
        if compiled or known(~errors[0].finite):
            break
        worst = jax.tree.map(lambda *each: namespace(each).stack(each).max(axis=0), *errors)
        only_rounding = (worst.total <= worst.rounding) & (worst.total > before / 2)
        if not known((worst.total > tolerance) & ~only_rounding):
            break
        if known(worst.azimuthal > worst.polar / 4) and (more := next(azimuths, None)):
            finer = dataclasses.replace(grid, azimuths=more)
        else:
            finer = dataclasses.replace(grid, rule=next(rules, grid.rule))
        if finer == grid or math.prod(finer.nodes(edges)) > _MOST_POINTS:
            break
        require(finer, "Resolving the weight", "Raise the tolerance.")
        grid, before = finer, worst.total
    return grid, breaks, errors[0]


def _adapted(
    grid: Grid,
    weight: Weight,
    breaks: Angles,
    places: tuple[int, ...],
    order: int,
    goal: float,
    compiled: bool,
) -> Angles:
    def halve(state: Any) -> Any:
        breaks, _, rounds = state
        errors = [each.by_interval for each in grid.errors(weight, breaks, places, order)]
        worst = namespace(errors).stack(errors).max(axis=0)
        theta, halved = GaussKronrod.halved(grid.rule, breaks.theta, worst, goal)
        return breaks._replace(theta=theta), halved, rounds + 1

    def going(state: Any) -> Any:
        return state[1] & (state[2] < _MOST_ROUNDS)

    state = breaks, True, 0
    if compiled:
        return jax.lax.while_loop(going, halve, state)[0]
    # Each call brings a new function, which a compiled loop would compile anew.
    while known(going(state)):
        stop_if_asked()
        state = halve(state)
    return state[0]
