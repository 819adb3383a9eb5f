"""Masks, domains and penalties that name parts of a point, and methods that move only some of them."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.core import freeze

import mso_jax as mso
from mso_jax.minmax.method import declared_domain

CLIP, LABELS = mso.Box(-1.25, 1.25), {"x": "x", "y": "y"}


class Dual(nnx.Param):
    pass


class Player(nnx.Module):
    def __init__(self, kind):
        self.layers = nnx.List([kind(jnp.ones(2))])


class Game(nnx.Module):
    def __init__(self):
        self.generator, self.critic = Player(nnx.Param), Player(Dual)


def one_step(mask, domain):
    return optax.chain(mso.ascend(mask), mso.gda(0.5, domain=domain))


@pytest.mark.parametrize(
    ("mask", "domain"),
    [
        ({"generator": False, "critic": True}, {"generator": None, "critic": {"layers": [CLIP]}}),
        (nnx.PathContains("critic"), {nnx.PathContains("critic"): CLIP}),
        (lambda path, _: "critic" in path, {nnx.PathContains("generator"): None, ...: CLIP}),
        (Dual, {Dual: CLIP}),
        (
            nnx.map_state(lambda path, x: x.replace("critic" in path), nnx.state(Game())),
            nnx.map_state(lambda path, _: CLIP if "critic" in path else None, nnx.state(Game())),
        ),
    ],
    ids=["dict", "filter", "predicate", "type", "state"],
)
def test_nnx_parameters(mask, domain):
    game, tx = Game(), one_step(mask, domain)
    state = nnx.state(game)
    updates, _ = tx.update(state, tx.init(state), state)
    assert [float(x[0]) for x in jax.tree.leaves(updates)] == [0.25, -0.5]
    nnx.Optimizer(game, one_step(mask, domain), wrt=nnx.Param).update(game, state)
    assert (game.critic.layers[0][0], game.generator.layers[0][0]) == (1.25, 0.5)


def test_frozen_parameters():
    params = freeze({"generator": {"w": jnp.ones(())}, "critic": {"w": jnp.ones(())}})
    for mask in ({"generator": False, "critic": True}, nnx.PathContains("critic")):
        tx = one_step(mask, {"generator": None, "critic": CLIP})
        assert tx.update(params, tx.init(params), params)[0] == freeze(
            {"generator": {"w": -0.5}, "critic": {"w": 0.25}}
        )


@pytest.mark.parametrize(
    ("mask", "domain", "message"),
    [
        ({"generator": False, "critc": True}, None, r"mask does not match.* no entry for \['critic'"),
        (nnx.PathContains("critc"), None, "mask has the filter .* picks no parameter"),
        (True, {"generator": None, "critic": None, "judge": CLIP}, r"domain .* the point has no \['judge'\]"),
    ],
)
def test_a_misspelt_part_is_named(mask, domain, message):
    params, tx = nnx.state(Game()), one_step(mask, domain)
    with pytest.raises(ValueError, match=message):
        tx.update(params, tx.init(params), params)


def test_a_domain_in_a_partition_holds_only_for_its_method():
    tx = optax.partition({"x": mso.extragradient(0.5), "y": mso.mdeg(0.5, domain=mso.Box(0, 1))}, LABELS)
    solved = mso.solve(lambda z: jax.tree.map(lambda x: x - 5, z), {"x": 0.0, "y": 0.0}, tx)
    assert solved.converged
    chex.assert_trees_all_close(solved.value, {"x": 5, "y": 1}, rtol=1e-5)


def test_the_terms_of_wrapped_methods():
    point, sparse = {"x": jnp.ones(2), "y": jnp.ones((3, 1))}, mso.L1(1)
    both = optax.partition({"x": mso.gda(1, domain=CLIP), "y": mso.gda(1, penalty=sparse)}, LABELS)
    assert declared_domain(both, point) == {"x": CLIP, "y": sparse}
    assert declared_domain(both, point, domain={"x": None, "y": None}) == {"x": None, "y": sparse}
    assert declared_domain(optax.flatten(mso.gda(1, domain=CLIP)), point) is CLIP
    with pytest.raises(ValueError, match="rearranged"):
        declared_domain(optax.flatten(mso.gda(1, domain=mso.Simplex(5))), point)
    mixed = optax.partition({"x": optax.sgd(1), "y": mso.gda(1)}, LABELS)
    assert declared_domain(mixed, point, penalty={"x": None, "y": sparse})["y"] is sparse
    with pytest.raises(ValueError, match="penalty needs a method with a proximal step"):
        declared_domain(mixed, point, penalty=sparse)


def test_a_flattened_method_solves_on_a_product():
    domain, method = (mso.Simplex(2), None), optax.flatten(mso.mdeg(0.5))
    solved = mso.solve(lambda z: (z[0] - jnp.array([1, 0.5]), z[1] - 5), ([0.5, 0.5], 0.0), method, domain=domain)
    np.testing.assert_allclose(np.hstack(solved.value), [0.75, 0.25, 5], rtol=1e-5)
