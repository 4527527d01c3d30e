"""A network as a SymPy expression. Its activation is translated from what JAX traces."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import sympy
from jax.extend.core import ClosedJaxpr, Literal

from workbench.runtime.errors import WorkbenchError
from workbench.ude.formula import FUNCTIONS, scalar_names
from workbench.ude.neural import Neural, effective_weights, symmetrised

_DIGITS = 17  # Enough to give back every float64.
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name.lower(): getattr(sympy, name) for name in (*FUNCTIONS, "sqrt", "erf", "erfc")},
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "pow")},
    **{name: getattr(sympy, name.title()) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    "div": operator.truediv,
    "square": lambda x: x**2,
    "rsqrt": lambda x: 1 / sympy.sqrt(x),
    "log1p": lambda x: sympy.log(1 + x),
    "expm1": lambda x: sympy.exp(x) - 1,
    "logistic": lambda x: 1 / (1 + sympy.exp(-x)),
    "select_n": lambda which, no, yes: sympy.Piecewise((yes, which), (no, True)),
}


def network_expression(network: Neural) -> Any:
    names = scalar_names(network.inputs, network.input_shapes)
    weights, biases = (map(_numbers, x) for x in (effective_weights(network), network.biases))
    *hidden, last = zip(weights, biases, strict=True)

    def units(x: np.ndarray) -> np.ndarray:
        x = (x - _numbers(network.centre)) / _numbers(network.spread)
        for weight, bias in hidden:
            x = _applied(network.activation, x @ weight + bias)
        return x

    x = np.array(list(map(sympy.Symbol, names)))
    x = symmetrised(network.symmetry, units, x) @ last[0]
    x = x if network.symmetry == "odd" else x + last[1]
    x = _numbers(network.scale) * (_applied(jax.nn.softplus, x) if network.positive else x)
    return x[0] if network.outputs is None else list(x)


def _numbers(array: Any) -> np.ndarray:
    return np.frompyfunc(lambda x: sympy.Float(x, _DIGITS), 1, 1)(np.asarray(array, float))


def _applied(function: Callable[..., Any], units: np.ndarray) -> np.ndarray:
    unit = sympy.Dummy(real=True)
    with jax.enable_x64(True):
        (curve,) = _translated(jax.make_jaxpr(function)(np.zeros(max(len(units), 2))), unit)
    with sympy.evaluate(False):  # SymPy would take long to compare the arguments of each Max.
        return np.array([curve.xreplace({unit: value}) for value in units])


def _translated(program: ClosedJaxpr, *arguments: Any) -> list[Any]:
    """Every array of the program stands for any one of its entries."""
    known = dict(zip(program.jaxpr.invars, arguments, strict=True))
    known |= dict(zip(program.jaxpr.constvars, map(_constant, program.consts), strict=True))

    def read(variable: Any) -> Any:
        return _constant(variable.val) if isinstance(variable, Literal) else known[variable]

    for equation in program.eqns:
        name, options = equation.primitive.name, equation.params
        values = list(map(read, equation.invars))
        if name in {"jit", "custom_jvp_call"}:
            values = _translated(options.get("jaxpr") or options["call_jaxpr"], *values)
        elif name == "integer_pow":
            values = [values[0] ** options["y"]]
        elif name in _OPERATIONS:
            values = [_OPERATIONS[name](*values)]
        elif name not in {"broadcast_in_dim", "convert_element_type"} or not values[0].is_number:
            raise _refusal(repr(name))
        known.update(zip(equation.outvars, values, strict=True))
    return list(map(read, program.jaxpr.outvars))


def _constant(value: Any) -> Any:
    if np.ndim(value):
        raise _refusal("an array")
    return sympy.Integer(int(value)) if float(value).is_integer() else _numbers(value)


def _refusal(what: str) -> WorkbenchError:
    return WorkbenchError(
        f"The activation uses {what}, which has no expression here. Write it for one unit, with "
        "arithmetic, jnp.where and elementary functions, or copy the arrays that Neural documents."
    )
