"""A Flax classifier learns on minibatches under a limit on demographic parity.

Run `python examples/fairness.py`. The two groups' mean predictions may differ by at most LIMIT.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import mso_jax as mso

LIMIT, FEATURES, WIDTH, BATCH, RATE = 0.05, 10, 32, 256, 3e-2
MARGIN = 0.002  # for the noise of minibatches


def make_data(count=20_000, seed=0):
    """Features, labels and groups. The group shifts two features, and through them the label."""
    random = np.random.default_rng(seed)
    group = random.random(count) < 0.4
    x = random.normal(size=(count, FEATURES)) + group[:, None] * (np.arange(FEATURES) < 2)
    label = 2 * x[:, 0] + x[:, 1] + x[:, 2] * x[:, 3] - 1 > random.logistic(size=count)
    return x.astype("f4"), label.astype("f4"), group.astype("f4")


def loss_and_gap(logits, label, group):
    chance = jax.nn.sigmoid(logits)
    gap = chance @ (group / group.sum() - (1 - group) / (1 - group).sum())
    return optax.sigmoid_binary_cross_entropy(logits, label).mean(), gap


def train(data, key, limit=LIMIT, iterations=4000):
    """The trained model's logits on the data. An iteration takes two minibatches."""
    rngs = nnx.Rngs(key)
    graph, params = nnx.split(
        nnx.Sequential(nnx.Linear(FEATURES, WIDTH, rngs=rngs), nnx.relu, nnx.Linear(WIDTH, 1, rngs=rngs))
    )
    logits = lambda params, x: nnx.merge(graph, params)(x)[:, 0]
    measure = lambda params, batch: loss_and_gap(logits(params, batch[0]), *batch[1:])

    target = limit - MARGIN
    rules = mso.Constraints(at_most=lambda params, batch: jnp.array([1, -1]) * measure(params, batch)[1] - target)
    field = rules.operator(jax.grad(lambda params, batch: measure(params, batch)[0]))
    tx = mso.extra_adam(optax.cosine_decay_schedule(RATE, iterations), rules.domain(), b1=0.9)

    def step(carry, rows):
        point, state = carry
        updates, state = tx.update(field(point, [column[rows] for column in data]), state, point)
        return (optax.apply_updates(point, updates), state), None

    point = params, rules.init(params, data)
    batches = jax.random.randint(rngs(), (2 * iterations, BATCH), 0, len(data[0]))
    (point, state), _ = jax.lax.scan(step, (point, tx.init(point)), batches)
    return logits(mso.iterate(state, point)[0], data[0])


if __name__ == "__main__":
    data, compiled = make_data(), jax.jit(train)
    for limit in (1.0, LIMIT):
        loss, gap = loss_and_gap(compiled(data, jax.random.key(0), limit), *data[1:])
        print(f"limit {limit:g}: loss {loss:.4f}, gap {gap:.4f}")
