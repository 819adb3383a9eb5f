import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mso_jax as mso
from mso_jax import domains


def kuhn_winnings(first, second):
    """The first player's mean winnings. For each card, it bets, or calls after a check; the second calls, or bets."""
    wins = np.sign(np.arange(3)[:, None] - np.arange(3))
    (bet, late_call), (call, late_bet) = first[..., None], second[:, None]
    after_bet = call * 2 * wins + 1 - call
    after_check = (1 - late_bet) * wins + late_bet * (late_call * 2 * wins - 1 + late_call)
    return ((bet * after_bet + (1 - bet) * after_check) * np.abs(wins)).sum() / 6


@pytest.mark.slow
def test_kuhn_poker_in_behaviour_strategies(key):
    losses, domain = [lambda x, y: -kuhn_winnings(x, y), kuhn_winnings], mso.Box(0, 1)
    pure = np.reshape(list(itertools.product([0.0, 1], repeat=6)), (-1, 2, 3))
    nash = np.array([[0, 0, 0], [0, 1 / 3, 1]]), np.array([[0, 1 / 3, 1], [1 / 3, 0, 1]])
    # Always betting leaves the later decisions unreached, and no gradient shows what mending them would gain.
    stuck = np.array([[1.0, 1, 1], [1, 0, 0]]), np.array([[0.0, 1, 1], [1, 1, 1]])
    tangent = jax.jit(lambda z: domains.tangent(domain, z, mso.game_operator(losses)(z)))
    np.testing.assert_allclose([tangent(nash), tangent(stuck)], 0, atol=1e-7)
    exploitable = []
    for x, y in [nash, stuck, *np.random.default_rng(0).random((3, 2, 2, 3))]:
        value, best = kuhn_winnings(x, y), mso.best_responses(losses, (x, y), domain, key, max_evals=50_000)
        exact = max(kuhn_winnings(p, y) for p in pure) - value, value - min(kuhn_winnings(x, p) for p in pure)
        np.testing.assert_allclose(best.gains, exact, atol=1e-5)
        assert kuhn_winnings(best.responses[0], y) - value == pytest.approx(exact[0], abs=1e-5)
        exploitable.append(best.exploitability > 1e-3)
    assert kuhn_winnings(*nash) == pytest.approx(-1 / 18) and not exploitable[0] and all(exploitable[1:])


def test_a_loss_with_no_minimum_shows_a_gain_and_is_not_complete(key):
    best = mso.best_responses([lambda x, y: x * y, lambda x, y: -x * y], [0.0, 1.0], None, key, max_evals=5000)
    assert best.gains[0] > 1e5 and best.gains[1] == 0 and not best.complete[0]


@pytest.mark.parametrize(
    ("losses", "z", "message"),
    [
        (jnp.multiply, (0.0, 0.0), "losses must be a list"),
        ([jnp.multiply], (0.0, 0.0), "one entry for each of 1 players"),
        ([jnp.multiply] * 2, (0.0, 2.0), "lie in the domain"),
        ([jnp.divide] * 2, (0.0, 0.0), "finite at z"),
    ],
)
def test_bad_arguments_are_named(losses, z, message, key):
    with pytest.raises(ValueError, match=message):
        mso.best_responses(losses, z, mso.Box(0, 1), key)
