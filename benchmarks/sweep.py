"""Each way of solving against a plain JAX loop of the same method, over sizes, trees and float widths."""

import jax
import jax.numpy as jnp
import optax

import mso_jax as mso
from benchmarks.batches import HEADER, cells, warm_up
from benchmarks.plain_jax import optax_loop, over_starts
from benchmarks.timing import row, side_by_side, table

TOL, BUDGET = 1e-3, 5000
METHODS = {"extragradient": mso.extragradient(0.3), "auto_eg": mso.auto_eg(), "optax.sgd": optax.sgd(0.3)}

# starts (None is `solve`), variables, leaves, bits, method, whether some starts are far slower
ROWS = [
    (None, 2, 1, 32, "extragradient", False),
    (None, 2, 1, 64, "auto_eg", False),
    (None, 1000, 1, 64, "extragradient", False),
    (None, 1000, 1, 32, "auto_eg", False),
    (None, 10**6, 1, 32, "extragradient", False),
    (None, 10**6, 1, 32, "optax.sgd", False),
    (None, 10**5, 1, 64, "auto_eg", False),
    (None, 20_000, 200, 32, "extragradient", False),
    (10, 2, 2, 32, "extragradient", False),
    (1000, 2, 1, 64, "auto_eg", False),
    (1000, 50, 1, 32, "auto_eg", False),
    (1000, 300, 30, 32, "extragradient", False),
    (10**5, 6, 1, 64, "extragradient", False),
    (10**5, 2, 1, 32, "optax.sgd", True),
    (10**4, 50, 1, 32, "extragradient", True),
    (10**7, 2, 1, 32, "extragradient", False),
]


def field(z):
    """Monotone, and flat far from 0, so that the distance of a start sets its number of steps."""
    return jax.tree.map(lambda x: (x + 0.5 * jnp.roll(x, 1)) / jnp.sqrt(1 + x * x + jnp.roll(x, 1) ** 2), z)


def solves():
    warm_up()
    table("Eager calls against jit of a plain loop", "starts", "variables", "leaves", "bits", "method", "work", *HEADER)
    for count, size, leaves, bits, name, uneven in ROWS:
        with jax.enable_x64(bits == 64):
            draws = jax.random.uniform(jax.random.key(0), (leaves, count or 1, size // leaves), minval=0.5, maxval=2)
            draws *= jnp.where(uneven & (jnp.arange(count or 1) % 101 == 0), 200, 1)[:, None]
            loop, starts = optax_loop(field, METHODS[name], TOL, BUDGET), list(draws if count else draws[:, 0])
            plain, ours = (over_starts(loop), mso.solve_batch) if count else (jax.jit(loop), mso.solve)
            timings = side_by_side(
                lambda plain=plain, z=starts: plain(z),
                lambda ours=ours, z=starts, name=name: ours(field, z, METHODS[name], tol=TOL, max_evals=BUDGET),
                seconds=1.5,
                least=1,
            )
        row(
            f"{count:,}" if count else "solve",
            f"{size:,}",
            leaves,
            bits,
            name,
            "uneven" if uneven else "even",
            *cells(*timings),
        )
