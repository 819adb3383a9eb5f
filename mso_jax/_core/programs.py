"""Reading and replaying traced programs."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import core

CALLS = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
"""Operations that only call another program, with the parameter that holds it."""

_PRODUCT_SPEED = 16  # multiplications that a matrix product does in the time of one elementwise operation
_LOOP_TRIPS = 8  # a guess, for loops whose length depends on the data
_CALLBACK_COST = 10_000  # at the least, to leave compiled code for Python


def bind(eqn: core.JaxprEqn, *operands: Any, **changed: Any) -> Any:
    """Applies a traced operation to other operands, with any parameters changed."""
    with eqn.ctx.manager:
        return eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params({**eqn.params, **changed}))


def equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Every operation of a program, at any depth."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            yield from equations(inner)


def uses(jaxpr: core.Jaxpr, names: frozenset[str]) -> bool:
    return any(eqn.primitive.name in names for eqn in equations(jaxpr))


def rewritten(program: Any, names: frozenset[str], replace: Callable[[core.JaxprEqn], list[core.JaxprEqn]]) -> Any:
    """The traced programs in a parameter, with each named operation replaced. Anything else is returned."""
    if isinstance(program, tuple) and any(isinstance(part, core.ClosedJaxpr) for part in program):
        return getattr(program, "_make", tuple)(rewritten(part, names, replace) for part in program)
    if not isinstance(program, core.ClosedJaxpr) or not uses(program.jaxpr, names):
        return program
    replaced: list[core.JaxprEqn] = []
    for eqn in program.jaxpr.eqns:
        params = {name: rewritten(value, names, replace) for name, value in eqn.params.items()}
        replaced += replace(eqn) if eqn.primitive.name in names else [eqn.replace(params=params)]
    return program.replace(jaxpr=program.jaxpr.replace(eqns=replaced))


def substitute(eqn: core.JaxprEqn, function: Callable[..., Any]) -> list[core.JaxprEqn]:
    """A call of `function`, to stand in an operation's place."""
    (call,) = jax.make_jaxpr(jax.jit(function))(*(var.aval for var in eqn.invars)).eqns
    return [call.replace(invars=eqn.invars, outvars=eqn.outvars)]


def entries(var: Any) -> int:
    return math.prod(getattr(var.aval, "shape", ()))


def calls_python(eqn: core.JaxprEqn) -> bool:
    return "callback" in eqn.primitive.name


def cost(jaxpr: core.Jaxpr) -> float:
    """Roughly how many elementwise operations on single numbers a program is worth."""

    def of_equation(eqn: core.JaxprEqn) -> float:
        if inner := list(core.jaxprs_in_params(eqn.params)):
            trips = _LOOP_TRIPS if eqn.primitive.name == "while" else eqn.params.get("length", 1)
            return trips * sum(map(cost, inner))
        sizes = [entries(var) for var in (*eqn.invars, *eqn.outvars)]
        if eqn.primitive.name in ("dot_general", "conv_general_dilated"):
            return max(sizes) / 4 + math.sqrt(math.prod(sizes)) / _PRODUCT_SPEED
        if eqn.primitive.name in FACTORISATIONS:
            return max(sizes) ** 1.5
        return _CALLBACK_COST if calls_python(eqn) else max(sizes, default=0)

    return sum(map(of_equation, jaxpr.eqns))


def has_open_ended_cost(jaxpr: core.Jaxpr) -> bool:
    """Whether `cost` may be far too low."""
    return any(eqn.primitive.name in ("while", "ffi_call") or calls_python(eqn) for eqn in equations(jaxpr))


def without_mesh() -> Any:
    """A context for tracing what may be replayed on any device of any mesh."""
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))


FACTORISATIONS = frozenset(
    """cholesky eig eigh geqp3 geqrf hessenberg householder_product lu ormqr qr schur svd triangular_solve
    tridiagonal tridiagonal_solve""".split()  # noqa: SIM905
)
