"""Keys that are equal exactly when two traced programs, and their derivatives, compute the same."""

import hashlib
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from mso_jax._core.programs import bind

_CUSTOM_DERIVATIVES = {"custom_jvp_call", "custom_vjp_call"}

# Inner programs such as those of `jnp` functions recur from trace to trace, so their keys are remembered.
_known: dict[bool, weakref.WeakKeyDictionary[core.Jaxpr, "Key"]] = {
    with_rules: weakref.WeakKeyDictionary() for with_rules in (False, True)
}


class Key:
    """A value that is hashed once. One that cannot be hashed is compared by identity."""

    def __init__(self, value: Any) -> None:
        self.value = value
        try:
            self._compared, self._hash = (type(value), value), hash(value)
        except TypeError:
            self._compared, self._hash = (type(value), id(value)), id(value)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Key) and self._hash == other._hash and self._compared == other._compared
        )


def fingerprint(jaxpr: core.Jaxpr, with_rules: bool = True) -> Key:
    """The key of a program. `with_rules` also covers custom derivatives, which its equations do not show."""
    if jaxpr not in _known[with_rules]:
        inputs = (*jaxpr.constvars, *jaxpr.invars)
        numbers = {var: number for number, var in enumerate(inputs)}

        def atoms(variables: Any) -> tuple[Any, ...]:
            return tuple(
                (var.aval, _array_key(var.val)) if isinstance(var, core.Literal) else numbers[var] for var in variables
            )

        steps = []
        for eqn in jaxpr.eqns:
            steps.append((eqn.primitive, atoms(eqn.invars), _parameters_key(eqn, with_rules)))
            numbers.update((var, (len(steps), position)) for position, var in enumerate(eqn.outvars))  # type: ignore[misc]
        _known[with_rules][jaxpr] = Key((tuple(var.aval for var in inputs), tuple(steps), atoms(jaxpr.outvars)))
    return _known[with_rules][jaxpr]


def _array_key(array: Any) -> Any:
    if isinstance(array, jax.core.Tracer | jax.Ref):
        return Key([array])  # equal to nothing else
    if isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
        return _array_key(array)
    values = np.asarray(array)
    return values.dtype, values.shape, hashlib.blake2b(values.tobytes()).digest()


def _parameters_key(eqn: core.JaxprEqn, with_rules: bool) -> Any:
    if eqn.primitive.name not in _CUSTOM_DERIVATIVES:
        return tuple((name, _value_key(value, with_rules)) for name, value in eqn.params.items())
    # The rule is a new Python function at every trace, so what it computes stands in for it.
    return _value_key(eqn.params["call_jaxpr"], with_rules), _rule_key(eqn) if with_rules else None


def _value_key(value: Any, with_rules: bool) -> Any:
    if isinstance(value, core.ClosedJaxpr):
        return fingerprint(value.jaxpr, with_rules), tuple(map(_array_key, value.consts))
    if isinstance(value, core.Jaxpr):
        return fingerprint(value, with_rules)
    if isinstance(value, tuple | list):
        return tuple(_value_key(part, with_rules) for part in value)
    return _array_key(value) if isinstance(value, np.ndarray | jax.Array) else Key(value)


def _rule_key(eqn: core.JaxprEqn) -> Any:
    closed_over = eqn.params["num_consts"]

    def derivative(*operands: jax.Array) -> Any:
        def call(*inputs: jax.Array) -> Any:
            return bind(eqn, *operands[:closed_over], *inputs)

        outputs, pull_back = jax.vjp(call, *operands[closed_over:])
        return pull_back(
            [x if jnp.issubdtype(x.dtype, jnp.inexact) else np.zeros(x.shape, jax.dtypes.float0) for x in outputs]
        )

    try:
        traced = jax.make_jaxpr(derivative)(*(var.aval for var in eqn.invars))
    except Exception:  # a user's rule may raise anything; with nothing to compare, the program is not shared
        return Key([eqn])
    return _value_key(traced, with_rules=False)
