"""Constraints and penalties on problems whose answers other algorithms give."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import mso_jax as mso
from examples import fairness


def test_a_classifier_meets_its_fairness_limit(key):
    data, train = fairness.make_data(4000), jax.jit(fairness.train, static_argnums=3)
    (_, free_gap), (loss, gap) = (fairness.loss_and_gap(train(data, key, x, 1000), *data[1:]) for x in (1.0, 0.05))
    assert free_gap > 0.3 and gap == pytest.approx(0.05, abs=0.005)
    assert loss < 0.85 * special.entr([data[1].mean(), 1 - data[1].mean()]).sum()  # a constant would be fair too


@pytest.mark.slow
def test_entropic_transport_matches_sinkhorn(x64):
    grid, (rows, columns) = np.linspace(0, 1, 6), np.random.default_rng(0).dirichlet(np.full(6, 3), 2)
    cost, right = (grid[:, None] - grid) ** 2, np.ones(6)
    kernel = np.exp(-cost / 0.05)
    for _ in range(5000):
        left = rows / (kernel @ right)
        right = columns / (left @ kernel)
    rules = mso.Constraints(equal=lambda plan: (plan.sum(1) - rows, plan.sum(0) - columns))
    solved = mso.solve(
        lambda plan: jnp.asarray(cost), np.outer(rows, columns), penalty=mso.Entropy(0.05), constraints=rules
    )
    assert solved.converged and solved.value.min() < 1e-8
    np.testing.assert_allclose(solved.value, left[:, None] * kernel * right, rtol=1e-5)


@pytest.mark.slow
def test_kuhn_poker_in_sequence_form(x64):
    """For each card, x is (bet, check, check and call, check and fold), and y is (call, fold, bet, check)."""
    wins = np.sign(np.arange(3)[:, None] - np.arange(3))
    showdown, concession = np.zeros((2, 4, 4))
    showdown[[0, 1, 2], [0, 3, 2]], concession[[0, 3], [1, 2]] = [2, 1, 2], [1, -1]
    payoff = (np.kron(wins, showdown) + np.kron(np.abs(wins), concession)) / 6
    winnings = lambda x, y: x.ravel() @ payoff @ y.ravel()

    def flows(z):
        x, y = (part.T for part in z)
        return x[0] + x[1] - 1, x[2] + x[3] - x[1], y[0] + y[1] - 1, y[2] + y[3] - 1

    F, start = mso.saddle_operator(lambda x, y: -winnings(x, y)), (np.full((3, 4), 0.5),) * 2
    solved = mso.solve(F, start, domain=mso.Box(0, np.inf), constraints=mso.Constraints(equal=flows))
    assert solved.converged and winnings(*solved.value) == pytest.approx(-1 / 18, abs=1e-8)
