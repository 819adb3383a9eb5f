import re

import jax
import jax.numpy as jnp
import optax

import mso_jax as mso
from mso_jax.engine import cpu

UNOPTIMISED = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_parallel_codegen_split_count": 1,
}
# With the older emitters, unoptimised code can lose the gradient of a `max`. A test that needs one is `optimised`.
QUICK_COMPILING = cpu.compiler_options(arrays=1) | UNOPTIMISED

# A new method is a new row. Each is (factory, keyword arguments) for an F with L near 1.
METHODS = {
    "gda": (mso.gda, {"step_size": 0.3}),
    "extragradient": (mso.extragradient, {"step_size": 0.5}),
    "eg_plus": (mso.eg_plus, {"step_size": 0.6, "update_size": 0.3}),
    "adaptive_eg_plus": (mso.adaptive_eg_plus, {"step_size": 0.6, "rho": -0.1, "relaxation": 1.2}),
    "n_step_eg": (mso.n_step_eg, {"step_sizes": (0.3, 0.2, 0.4), "rho": -0.1, "relaxation": 1.2}),
    "mdeg": (mso.mdeg, {"step_size": 0.3, "rho": -0.05, "relaxation": 1.2}),
    "proximal_eg": (mso.proximal_eg, {"step_size": 0.7, "rho": -0.1, "relaxation": 1.2}),
    "auto_eg": (mso.auto_eg, {}),
}
# Adam's steps ignore the size of F, so it is left out of the tests that count on a small F for small steps.
EVERY_METHOD = {**METHODS, "extra_adam": (mso.extra_adam, {"learning_rate": 0.05})}


def build(name, **extra):
    factory, settings = EVERY_METHOD[name]
    return factory(**{**settings, **extra})


def run(tx, F, z, updates, after=lambda z: z):
    """The ordinary optax loop under `scan`: the evaluated points, the last parameters and the last state."""

    def step(carry, _):
        z, state = carry
        change, state = tx.update(F(z), state, z)
        return (after(optax.apply_updates(z, change)), state), z

    (z, state), points = jax.lax.scan(step, (z, tx.init(z)), length=updates)
    return points, z, state


def rotation(z):
    return jnp.stack([z[1], -z[0]])


def assert_portable(function, *arguments):
    for platform in ("cuda", "tpu"):
        text = jax.export.export(jax.jit(function), platforms=[platform])(*arguments).mlir_module()
        targets = set(re.findall(r"custom_call @([\w.]+)", text))
        assert not [name for name in targets if re.search("callback|lapack|cpu|host", name, re.I)], platform
        assert not re.search(r"stablehlo\.(send|recv|outfeed|infeed)", text)
