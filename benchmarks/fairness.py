"""The fairness example beside Cooper: the same data, network, batches, schedule and number of gradients."""

import functools

import jax

from benchmarks.timing import duration, row, table, timed
from examples.fairness import BATCH, FEATURES, LIMIT, MARGIN, RATE, WIDTH, loss_and_gap, make_data, train

ITERATIONS = 4000


def train_with_cooper(cooper, torch, data):
    torch.manual_seed(0)
    x, label, group = map(torch.from_numpy, data)
    model = torch.nn.Sequential(torch.nn.Linear(FEATURES, WIDTH), torch.nn.ReLU(), torch.nn.Linear(WIDTH, 1))

    class Parity(cooper.ConstrainedMinimizationProblem):
        def __init__(self):
            super().__init__()
            multiplier = cooper.multipliers.DenseMultiplier(num_constraints=2)
            self.limit = cooper.Constraint(constraint_type=cooper.ConstraintType.INEQUALITY, multiplier=multiplier)

        def compute_cmp_state(self):
            rows = torch.randint(len(x), (BATCH,))
            logits, member = model(x[rows])[:, 0], group[rows]
            gap = logits.sigmoid() @ (member / member.sum() - (1 - member) / (1 - member).sum())
            loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, label[rows])
            state = cooper.ConstraintState(violation=torch.stack([gap, -gap]) - (LIMIT - MARGIN))
            return cooper.CMPState(loss=loss, observed_constraints={self.limit: state})

    problem = Parity()
    primal = cooper.optim.ExtraAdam(model.parameters(), lr=RATE)
    dual = cooper.optim.ExtraAdam(problem.dual_parameters(), lr=RATE, maximize=True)
    optimizer = cooper.optim.ExtrapolationConstrainedOptimizer(problem, primal, dual)
    schedules = [torch.optim.lr_scheduler.CosineAnnealingLR(part, ITERATIONS) for part in (primal, dual)]
    for _ in range(ITERATIONS):
        optimizer.roll()
        for schedule in schedules:
            schedule.step()
    return model(x)[:, 0].detach().numpy()


def fairness():
    import cooper
    import torch

    data, compiled = make_data(), jax.jit(functools.partial(train, iterations=ITERATIONS))
    runs = {
        "extra_adam, with compiling": lambda: compiled(data, jax.random.key(0)),
        "extra_adam, again": lambda: compiled(data, jax.random.key(1)),
        "Cooper's ExtraAdam": lambda: train_with_cooper(cooper, torch, data),
    }
    table(f"A classifier with a gap of at most {LIMIT}", "method", "loss", "gap", "time")
    for name, run in runs.items():
        seconds, logits = timed(run)
        row(name, *map(float, loss_and_gap(logits, *data[1:])), duration(seconds))
