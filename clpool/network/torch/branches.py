"""Python's `if` on a tensor, which PyTorch's exporter refuses.

The method is exported once for each path through its conditions, and `where` picks each position's results.
"""

import operator
from collections.abc import Sequence
from functools import reduce

import torch

from clpool.errors import NetworkError
from clpool.network.torch.call import Call, Tensors, failure
from clpool.network.torch.substitutes import Condition, Substitutes, describe, too_many_branches

MAX_PATHS = 8
MAX_RUNS = 1000
"""To find the paths. Each assertion on each path takes one."""

Path = dict[Condition, bool]
"""The answer to each condition that a run meets, in order."""


def find_paths(call: Call, inputs: Tensors) -> list[Path]:
    """The paths that give a result. One that raises as soon as it is taken, as a failed `assert` does, is left out."""
    paths: list[Path] = []
    shapes: dict[str, torch.Size] = {}
    beginnings: list[Path] = [{}]
    for beginning in beginnings:
        results = call.attempt(inputs, run := Substitutes(beginning))
        fork = next(reversed(beginning), None)
        if fork is None:
            if isinstance(results, Exception):
                raise failure(results) from results
            shapes = {name: y.shape for name, y in results.items()}
        elif isinstance(results, Exception):
            if run.last_condition is None:
                raise NetworkError(
                    f"it branches on a tensor's values at {describe(fork)}, and the other branch fails on the example"
                    f" ({type(results).__name__}: {results}); use torch.where"
                ) from results
        elif shapes != {name: y.shape for name, y in results.items()}:
            raise NetworkError(f"the names or shapes of its results depend on a tensor's values at {describe(fork)}")
        elif len(paths) == MAX_PATHS:
            raise too_many_branches(fork)
        if not isinstance(results, Exception):
            paths.append(run.conditions)
        met = list(run.conditions.items())
        beginnings += [dict([*met[:at], (met[at][0], not met[at][1])]) for at in range(len(beginning), len(met))]
        if fork is not None and len(beginnings) > MAX_RUNS:
            raise too_many_branches(fork)
    return paths


def run_paths(call: Call, inputs: Tensors, paths: Sequence[Path]) -> Tensors:
    """The results of the path that the inputs take, found without a look at any tensor's values."""
    answers = {answer for path in paths for answer in path.items()}
    results: Tensors = {}
    for path in paths:
        own = call(inputs, run := Substitutes(path))
        forks = [condition for condition, answer in path.items() if (condition, not answer) in answers]
        if not forks:
            return own
        taken = reduce(operator.and_, [run.tested[fork].reshape(()).bool() == path[fork] for fork in forks])
        if run.conditions_before_integers > list(path).index(forks[0]):
            # The branch may guard an index, a divisor or a cast. Every path is known to work on the example.
            example = call.repeated(len(next(iter(inputs.values()))))
            own = call({name: torch.where(taken, x, example[name]) for name, x in inputs.items()}, Substitutes(path))
        results = {name: torch.where(taken, own[name], y) for name, y in results.items()} or own
    return results
