"""A small GAN learns a ring of 8 Gaussians with ExtraAdam, beside simultaneous and optimistic Adam.

Run `python examples/gan.py`. Every method gets the same number of gradients.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import mso_jax as mso

ANGLES = np.arange(8) * np.pi / 4
MODES, SPREAD = 2 * np.stack([np.cos(ANGLES), np.sin(ANGLES)], axis=1), 0.05
NOISE, WIDTH, BATCH = 8, 64, 128


def mlp(inputs, outputs, rngs):
    layers = [nnx.Linear(i, o, rngs=rngs) for i, o in ((inputs, WIDTH), (WIDTH, WIDTH), (WIDTH, outputs))]
    return nnx.Sequential(layers[0], nnx.relu, layers[1], nnx.relu, layers[2])


class Gan(nnx.Module):
    def __init__(self, rngs):
        self.generator, self.critic = mlp(NOISE, 2, rngs), mlp(3, 1, rngs)


def game_value(gan, key):
    """The generator minimises this, and the critic maximises it.

    The critic sees both sides blurred by a known, random amount, which shows it where modes are missing.
    """
    pick, jitter, noise, level, shake = jax.random.split(key, 5)
    real = jax.random.choice(pick, MODES, (BATCH,)) + SPREAD * jax.random.normal(jitter, (BATCH, 2))
    fake = gan.generator(jax.random.normal(noise, (BATCH, NOISE)))
    blur = jax.random.uniform(level, (BATCH, 1))
    judge = lambda x: gan.critic(jnp.hstack([x + blur**2 * jax.random.normal(shake, x.shape), blur]))
    return jnp.mean(nnx.log_sigmoid(judge(real)) + nnx.log_sigmoid(-judge(fake)))


CRITIC = nnx.PathContains("critic")
METHODS = {
    "ExtraAdam": lambda rate: optax.chain(mso.ascend(CRITIC), mso.extra_adam(rate, b2=0.99)),
    "simultaneous Adam": lambda rate: optax.chain(mso.ascend(CRITIC), optax.adam(rate, 0.0, 0.99)),
    "optimistic Adam": lambda rate: optax.chain(mso.ascend(CRITIC), optax.optimistic_adam_v2(rate, b1=0.0, b2=0.99)),
}


def trainer(method, gradients):
    """A compiled function from a key and a learning rate to samples of the trained generator."""

    def train(key, rate):
        init_key, train_key, sample_key = jax.random.split(key, 3)
        gan = Gan(nnx.Rngs(init_key))
        optimizer = nnx.Optimizer(gan, method(rate), wrt=nnx.Param)

        def step(number, carry):
            gan, optimizer = carry
            optimizer.update(gan, nnx.grad(game_value)(gan, jax.random.fold_in(train_key, number)))
            return gan, optimizer

        gan, optimizer = nnx.fori_loop(0, gradients, step, (gan, optimizer))
        nnx.update(gan, mso.iterate(optimizer.opt_state, nnx.state(gan, nnx.Param)))  # leave any trial point
        return gan.generator(jax.random.normal(sample_key, (4096, NOISE)))

    return jax.jit(train)


def quality(samples):
    """How many modes hold at least 2% of the samples, and the share within three deviations of a mode."""
    near = np.linalg.norm(np.asarray(samples)[:, None] - MODES, axis=2) < 3 * SPREAD
    return (near.mean(axis=0) > 0.02).sum(), near.any(axis=1).mean()


def main(methods=METHODS, rates=(3e-3,), gradients=20_000, seeds=5):
    print(f"| method | rate | modes of 8, for each of {seeds} seeds | good samples |\n| --- | --- | --- | --- |")
    for name, method in methods.items():
        train = trainer(method, gradients)
        for rate in rates:
            modes, good = zip(*(quality(train(jax.random.key(seed), rate)) for seed in range(seeds)))
            print(f"| {name} | {rate:g} | {' '.join(map(str, modes))} | {np.mean(good):.0%} |", flush=True)


if __name__ == "__main__":
    main()
