"""Pictures of landscapes, solves and training."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from mso_jax._core.trees import Tree
from mso_jax.domains import Domains
from mso_jax.engine.compiling import tuned_jit
from mso_jax.plot.canvas import axes_or_new
from mso_jax.search.found import Found
from mso_jax.search.space import Space
from mso_jax.solving.solution import History, Solution

Solutions = Solution | Mapping[str, Solution]


def _legend(ax: Any, lines: list[Any], labels: list[str]) -> None:
    if any(labels):
        for text in ax.legend(lines, labels, fontsize="small").get_texts():
            text.set_parse_math(False)


def _space(domain: Domains, sizes: tuple[int, ...]) -> Space:
    space = Space.of(domain)
    if space.size not in sizes:
        raise ValueError(f"domain must have {' or '.join(map(str, sizes))} variables to be drawn, got {space.size}")
    return space


def _grid(space: Space, count: int) -> tuple[list[np.ndarray], np.ndarray]:
    ticks = [middle + side * np.linspace(-0.5, 0.5, count) for middle, side in zip(space.center, space.extent)]
    return ticks, np.stack(np.meshgrid(*ticks), axis=-1).reshape(-1, space.size).astype(space.extent.dtype)


def _histories(solutions: Solutions) -> dict[str, History]:
    histories = {}
    for label, solution in (solutions if isinstance(solutions, Mapping) else {"": solutions}).items():
        if solution.history is None:
            raise ValueError("solutions must be solved with history=True to be drawn")
        histories[str(label)] = solution.history
    return histories


def landscape(
    f: Callable[..., Any], domain: Domains, found: Found | Tree = None, args: tuple[Any, ...] = (), ax: Any = None
) -> Any:
    """`f(x, *args)` over a domain of one or two variables, with a search's result or any points on it."""
    space, ax = _space(domain, (1, 2)), axes_or_new(ax)
    evaluate = tuned_jit(jax.vmap(lambda x: f(space.unflatten(x), *args)))
    ticks, grid = _grid(space, 200 if space.size == 2 else 1000)
    values = np.ma.masked_invalid(evaluate(grid))
    if space.size == 1:
        ax.plot(ticks[0], values)
    else:
        # Colouring by rank shows every basin, whatever the range of f.
        ranks = np.searchsorted(np.sort(values.compressed()), values.data) / len(values)
        ax.contourf(*ticks, np.ma.array(ranks, mask=values.mask).reshape(200, 200), 16, cmap="Blues_r", alpha=0.8)
    if found is not None:
        points = np.asarray(space.flatten_batch(found.points if isinstance(found, Found) else found, "found"))
        heights = points[:, 1] if space.size == 2 else evaluate(points)
        ax.scatter(points[:, 0], heights, s=24 if len(points) < 200 else 3, color="orangered", zorder=3, clip_on=False)
    return ax


def trajectories(
    F: Callable[..., Tree], domain: Domains, solutions: Solutions, args: tuple[Any, ...] = (), ax: Any = None
) -> Any:
    """The flow of `-F` over a domain of two variables, with the points that solves visited.

    `solutions` is one `Solution` or a dict of them by label, each single or batched, with `history=True`.
    """
    space, ax = _space(domain, (2,)), axes_or_new(ax)
    ticks, grid = _grid(space, 60)
    flow = -np.asarray(jax.vmap(lambda z: space.flatten(F(space.unflatten(z), *args)))(grid)).reshape(60, 60, 2)
    ax.streamplot(*ticks, flow[..., 0], flow[..., 1], color="0.82", linewidth=0.7, arrowsize=0.7, zorder=0)
    histories, lines = _histories(solutions), []
    for number, history in enumerate(histories.values()):
        paths = np.asarray(space.flatten(history.points)).reshape(-1, history.residuals.shape[-1], 2)
        visited = np.isfinite(np.asarray(history.residuals)).sum()
        width = np.clip(400 / visited**0.8, 0.5, 1.5)  # long paths must not hide the rest
        lines.append(ax.plot(paths[..., 0].T, paths[..., 1].T, color=f"C{number}", linewidth=width)[0])
        ax.scatter(*paths[:, 0].T, color="black", s=14, zorder=3)
    ax.set(xlim=ticks[0][[0, -1]], ylim=ticks[1][[0, -1]])
    _legend(ax, lines, list(histories))
    return ax


def residuals(solutions: Solutions, ax: Any = None) -> Any:
    """The residual against evaluations, for solves as in `trajectories`."""
    histories, lines, ax = _histories(solutions), [], axes_or_new(ax)
    for number, history in enumerate(histories.values()):
        curves = np.atleast_2d(history.residuals).T
        lines.append(ax.plot(np.arange(1, len(curves) + 1), curves, color=f"C{number}", linewidth=1)[0])
    ax.set(xscale="log", yscale="log", xlabel="evaluations of F", ylabel="residual")
    _legend(ax, lines, list(histories))
    return ax


def training_curve(prox: Any, ax: Any = None) -> Any:
    """The loss of a trained `ProxOperator` at each step, and its running mean."""
    losses, ax = np.asarray(prox.losses), axes_or_new(ax)
    window = max(1, len(losses) // 50)
    ax.plot(losses, color="0.8", linewidth=0.5)
    ax.plot(np.arange(window - 1, len(losses)), np.convolve(losses, np.ones(window) / window, "valid"))
    ax.set(xlabel="step", ylabel="loss", yscale="log" if losses.min() > 0 else "linear")
    return ax
