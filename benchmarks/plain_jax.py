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


def scanned(F, tx, updates):
    """The ordinary optax loop, for a fixed number of updates."""

    def step(carry, _):
        z, state = carry
        change, state = tx.update(F(z), state, z)
        return (optax.apply_updates(z, change), state), None

    return lambda z: lax.scan(step, (z, tx.init(z)), length=updates)[0][0]


def lbfgs(f, tol, max_steps=200):
    """optax's L-BFGS from one start. Gives the point, and whether its gradient is small."""
    tx, value_and_grad = optax.lbfgs(), optax.value_and_grad_from_state(f)

    def step(carry):
        x, state, _, steps = carry
        value, gradient = value_and_grad(x, state=state)
        change, state = tx.update(gradient, state, x, value=value, grad=gradient, value_fn=f)
        return x + change, state, jnp.abs(optax.tree.get(state, "grad")).max(), steps + 1

    def solve(x):
        x, _, slope, _ = lax.while_loop(lambda c: (c[2] > tol) & (c[3] < max_steps), step, (x, tx.init(x), jnp.inf, 0))
        return x, slope <= tol

    return solve


def newton(F, tol, max_steps=150):
    """Newton's method from one start. Gives the point, and whether F is small there."""

    def step(carry):
        z, value, steps = carry
        z = z - jnp.linalg.solve(jax.jacfwd(F)(z), value)
        return z, F(z), steps + 1

    def solve(z):
        z, value, _ = lax.while_loop(lambda c: (jnp.abs(c[1]).max() > tol) & (c[2] < max_steps), step, (z, F(z), 0))
        return z, jnp.abs(value).max() <= tol

    return solve


def reweighted_least_squares(A, y, alpha, p, x, steps=100):
    """Sparse recovery from one start, with a smoothing that fades."""

    def step(number, x):
        compliance = (x**2 + 0.75**number) ** (1 - p / 2) / (alpha * p)
        gram = (A * compliance) @ A.T + jnp.eye(len(y))
        return compliance * (jax.scipy.linalg.solve(gram, y, assume_a="pos") @ A)

    return lax.fori_loop(0, steps, step, x)


def greedy_flips(weights, signs):
    """Max-cut from one start: flips the best vertex while that gains. Gives the cut's weight."""

    def flip(carry):
        signs, pull = carry
        vertex = jnp.argmax(signs * pull)
        return signs.at[vertex].multiply(-1), pull - 2 * signs[vertex] * weights[vertex]

    signs, pull = lax.while_loop(lambda c: jnp.max(c[0] * c[1]) > 1e-4, flip, (signs, weights @ signs))
    return (weights.sum() - signs @ pull) / 4
