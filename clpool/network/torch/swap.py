"""Takes a module's weights into the network that was exported from it, if that then computes what the module does."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import nn

from clpool.errors import NetworkError
from clpool.network.graph import Array
from clpool.network.interface import NetworkLike
from clpool.network.torch import arguments
from clpool.network.torch.branches import find_paths
from clpool.network.torch.call import Call, Tensors, failure, find_method
from clpool.network.torch.comparison import Sample, check_agreement, disagreements, take_samples
from clpool.network.torch.eval_mode import in_eval_mode, load_state
from clpool.network.torch.probe import Layout, probe
from clpool.network.torch.record import REMEDY, Record, RecordedCall, compare
from clpool.network.torch.replica import tensors_in
from clpool.network.torch.state import describe_attributes, named_tensors, structure
from clpool.network.torch.trace import trace

_Network = TypeVar("_Network", bound=NetworkLike)

_OTHER_STRUCTURE = "the module has another structure than the network's"


def with_module(network: _Network, module: nn.Module) -> _Network:
    record, method = Record.from_metadata(network.metadata), str(network.metadata.get("method"))
    if record.call is None:
        return _with_first_version(network, module, method, record)
    with in_eval_mode(module) as prepared:
        weights, samples = _run(network, prepared, method, record, record.call)
    check_agreement(new := network._with_arrays(weights), samples)
    return new


def _run(
    network: NetworkLike, module: nn.Module, method: str, record: Record, recorded: RecordedCall
) -> tuple[dict[str, Array], list[Sample]]:
    """The weights, and the method's answers, once all else has been found as it was in the export."""
    found = structure(module)  # a layer may register a buffer in its first run, so absent tensors are checked later
    early = {name: kind for name, kind in record.structure.items() if name in found or not kind.startswith("a tensor ")}
    compare(early, found, _OTHER_STRUCTURE)
    call = Call(module, method, arguments.decode(recorded.nesting, recorded.examples, network))
    call.outputs = {name: source for name, (source, _) in recorded.outputs.items()}
    layouts = {name: Layout(spec.shape, recorded.outputs[name][1]) for name, spec in network.outputs.items()}
    samples, inputs = take_samples(call, recorded.rows, layouts), call.repeated(recorded.rows)
    with warmed_up(call, recorded.rows) as warm:
        _compare_settings(warm.module, record)
        traced = trace(warm, inputs, find_paths(warm, inputs), recorded.outputs)
        weights = record.weights_among(named_tensors(warm.module) | traced.outside, network.weights)
    if traced.digest != recorded.trace:
        known = set(recorded.steps)
        change = next((place for digest, place in traced.steps.items() if digest not in known), "its last step")
        raise NetworkError(
            f"the method no longer does what was exported, from {change} on. Look for a hook, or for a setting in a"
            f" dict, a helper object or a global. {REMEDY}"
        )
    return weights, samples


def _compare_settings(module: nn.Module, record: Record) -> None:
    compare(record.structure, structure(module), _OTHER_STRUCTURE)
    compare(
        record.attributes,
        describe_attributes(module, record.attributes),
        "only tensors are swapped, and the module uses a plain attribute that has changed",
    )


def _with_first_version(network: _Network, original: nn.Module, method: str, record: Record) -> _Network:
    """Version 1 of the record has neither the example nor a trace, and gives outputs only by their new names."""
    _compare_settings(original, record)
    with in_eval_mode(original) as module:
        new = network._with_arrays(record.weights_among(named_tensors(module), network.weights))
        for guess in arguments.from_input_names(find_method(module, method)[1], network):
            try:
                found = probe(call := Call(module, method, guess), None)
            except NetworkError:
                continue
            samples = take_samples(call, found.rows, found.layouts)

            def matches(name: str, result: str, samples: list[Sample] = samples) -> bool:
                renamed = [sample._replace(outputs={name: sample.outputs[result]}) for sample in samples]
                return samples[0].outputs[result].shape == new.outputs[name].shape and not disagreements(
                    new, renamed, [name]
                )

            if samples and all(any(matches(name, result) for result in found.layouts) for name in new.outputs):
                return new
    raise NetworkError(
        f"the network, which an earlier release of clpool made, would not compute what the module does. {REMEDY}"
    )


@contextmanager
def warmed_up(call: Call, rows: int) -> Iterator[Call]:
    """A replica that has run once, so that its caches are full whether or not the user has run the module."""
    with call.isolated() as (warm, copies):
        try:
            with copies:
                warm(warm.repeated(rows))
        except NetworkError:
            raise
        except Exception as error:
            raise failure(error) from error
        yield warm


def derived_from_state(call: Call, recorded: RecordedCall, used: Tensors) -> str | None:
    """Loads another state into a replica, and names anything `used` that then is neither as given nor as it was."""
    inputs = call.repeated(recorded.rows)
    try:
        with call.isolated() as (loaded, copies):
            with copies:
                loaded.module.train()
                state = loaded.module.state_dict(keep_vars=True)
                other = {id(x): x * 1.25 + 0.125 for x in tensors_in(state.values()) if x.is_floating_point()}
                given = {name: other[id(x)] for name, x in named_tensors(loaded.module).items() if id(x) in other}
                load_state(loaded.module, {key: other.get(id(x), x) for key, x in state.items()})
                loaded.module.eval()
            with warmed_up(loaded, recorded.rows) as warm:
                traced = trace(warm, inputs, find_paths(warm, inputs), recorded.outputs)
                if traced.digest != recorded.trace:
                    return "a setting"
                tensors, expected = named_tensors(warm.module) | traced.outside, used | given
                return next((repr(name) for name in used if not torch.equal(tensors[name], expected[name])), None)
    except Exception:  # such as an assertion on the made-up weights
        return "what it needs"
