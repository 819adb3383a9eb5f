"""The forms that a user would write without this package."""

import jax
import jax.numpy as jnp
import optax
from jax import lax


def nested_mdeg(F, step, tol, max_evals):
    """MDEG with rho = 0 from one start, as nested while loops. Gives the point and the evaluations."""

    def distance(z, w, value):
        return jnp.dot(value, z - w) / jnp.linalg.norm(value)

    def iteration(carry):
        z, value, evals = carry

        def explore(carry):
            w, value, best, _, trials = carry
            further = w - step * value
            new_value = F(further)
            new = distance(z, further, new_value)
            better = new - best > 1e-3 * step * jnp.linalg.norm(new_value)
            kept = optax.tree.where(better, (further, new_value, new), (w, value, best))
            return *kept, better, trials + 1

        w = z - step * value
        value = F(w)
        first = (w, value, distance(z, w, value), True, 1)
        w, value, best, _, trials = lax.while_loop(lambda c: c[3] & (c[4] < 100), explore, first)
        z = jnp.where(best > 0, z - best / jnp.linalg.norm(value) * value, w)
        return z, F(z), evals + trials + 1

    def solve(z):
        z, _, evals = lax.while_loop(
            lambda c: (jnp.linalg.norm(c[1]) > tol) & (c[2] < max_evals), iteration, (z, F(z), 1)
        )
        return z, evals

    return solve


def optax_loop(F, tx, tol, max_evals):
    """Any transformation from one start, in one while loop. Gives the point and the evaluations."""

    def step(carry):
        z, value, state, evals = carry
        updates, state = tx.update(value, state, z)
        z = optax.apply_updates(z, updates)
        return z, F(z), state, evals + 1

    def solve(z):
        unfinished = lambda carry: (optax.tree.norm(carry[1]) > tol) & (carry[3] < max_evals)
        z, _, _, evals = lax.while_loop(unfinished, step, (z, F(z), tx.init(z), 1))
        return z, evals

    return solve


def over_starts(solve):
    return jax.jit(jax.vmap(solve))
