"""Follows chains of calls: to trace them, and in a graph to merge their launches into one.

No call is held back to see what comes next, since other code may read its result. It is launched,
and if the next call finds that the graph has not grown since, that node gets a kernel for both.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fib_apply import hardware, torch_internals
from fib_apply.adapters.base import Adapter, Call, Serve, Tensors, adapters, require
from fib_apply.adapters.fused import Step, outputs
from fib_apply.adapters.layouts import guard_of
from fib_apply.candidates.candidate import Candidate
from fib_apply.dispatch import active, capture, graph_nodes
from fib_apply.dispatch.probation import FAILED
from fib_apply.errors import Building, Declined
from fib_apply.evidence.failures import switch_off, switched_off

# Tracing follows a shape's calls through a warm-up and a capture. Beside apply, where that would
# delay requests, it follows only a model's first layers.
FOLLOWED_CALLS, FOLLOWED_WHILE_SERVING = 512, 6
FOLLOWED_ROWS = 512  # no graph is larger
LONGEST_CHAIN = 3
Link = tuple[Step, Serve]  # a captured call, and what served it


class _Thread(threading.local):
    traced: Sequence[Step] = ()
    merged: Sequence[Link] = ()  # the calls that the node at `tip` stands for
    tip: graph_nodes.Tip | None = None
    on_trial: tuple[str, Serve] | None = None  # an adapter's name, and its unproven kernel


_thread = _Thread()
_merging = threading.RLock()  # threads share the streams on which launches are copied


@dataclass
class _FusedCall:
    existing: Sequence[Tensor]
    replace: Callable[[Callable[[], object]], None]


@functools.cache
def chains_of(adapter: Adapter) -> list[Adapter]:
    """Those that it may be a part of."""
    return [each for each in adapters().values() if adapter.name in each.parts]


def follows(adapter: Adapter, call: Call) -> bool:
    """A CPU has no graphs."""
    useful = call.device != hardware.CPU_INDEX and chains_of(adapter)
    return bool(useful) and torch_internals.available(torch_internals.Feature.FUSION)


def trace(adapter: Adapter, call: Call, tensors: Tensors) -> None:
    """Records each chain that ends in this call."""
    _thread.traced = steps = [
        *_thread.traced[1 - LONGEST_CHAIN :],
        _unowned(adapter, call, tensors),
    ]
    for start in range(len(steps) - 1):
        with contextlib.suppress(Declined):
            site, op, inputs = _join(steps[start:])
            # An engine captures its largest graph first, and the smaller ones will follow.
            rows = min(len(inputs[0]), op.rungs[-1])
            route = site.route((op, rows, call.device))
            require(route.call, route.refusal)
            site.adapter.check(route.call, inputs)
            counts_for_a_graph = rows == len(inputs[0]) and not site.choose  # or merging counts it
            route.calls += counts_for_a_graph or not hardware.capturing(call.device)
            route.trace(None, inputs)


def merging(adapter: Adapter, call: Call, serve: Serve) -> Serve:
    """For captured calls: `serve`, which launches a shipped kernel, unless a merge is possible."""

    def merge(context: Any, *tensors: Tensor) -> Any:
        before, step = _tip(call.device), Step(adapter, call, tensors)
        links = _thread.merged if before == _thread.tip else ()
        _thread.merged = ()
        after = before
        if before and links and (results := _merged([*links, (step, merge)], before)):
            (result,) = results
        else:
            result, links, after = serve(context, *tensors), (), _tip(call.device)
            if not (before and after and after.count == before.count + 1):
                return result
        _thread.merged = [*links, (_unowned(adapter, call, tensors, result), merge)]
        _thread.tip = after
        return result

    return merge


def _tip(device: int) -> graph_nodes.Tip | None:
    with contextlib.suppress(RuntimeError, AttributeError, OSError):  # so nothing is merged
        if hardware.capturing(device) and torch.cuda.current_device() == device:
            return graph_nodes.tip(device)
    return None


def _merged(links: Sequence[Link], tip: graph_nodes.Tip) -> tuple[Tensor | None] | None:
    """What the last call returns, if the node now does its work too."""
    steps = [step for step, _ in links]
    last = steps[-1]
    if torch.is_grad_enabled() and any(each.requires_grad for each in last.tensors):
        return None
    try:
        site, op, inputs = _join(steps)
    except Declined:
        return None
    adapter, device, trial = site.adapter, last.call.device, _thread.on_trial
    route = site.route((op, len(inputs[0]), device))
    route.calls += not trial
    if not (candidate := route.choice.captured) or candidate.digest in switched_off:
        return None
    try:
        with _merging:
            if trial and trial[0] == adapter.name:
                serve = trial[1]
            else:
                serve = _proven(site, route, links, inputs)
            replace = functools.partial(_replace, device, tip)
            results = serve(_FusedCall(adapter.existing(steps), replace), *inputs)
    except (Declined, torch.OutOfMemoryError) as reason:
        route.decline(str(reason) if isinstance(reason, Declined) else "memory is short")
        return None
    except Exception as error:
        switch_off(candidate, error, "Its calls stay separate. Please report this.")
        route.decline(FAILED)
        return None
    route.hits += not trial
    return (adapter.returned(last, results),)


def _replace(device: int, tip: graph_nodes.Tip, launch: Callable[[], object]) -> None:
    require(_tip(device) == tip, "allocating adds to the graph")  # as with cudaMallocAsync
    graph_nodes.replace(device, tip.last[0], launch)


def _join(steps: Sequence[Step]) -> tuple[Any, Any, Tensors]:
    """The site, the op and the inputs of these calls as one."""
    parts = tuple(step.adapter.name for step in steps)
    site = next((each for each in active.sites if each.adapter.parts == parts), None)
    require(site and len({step.call.device for step in steps}) == 1, "no chain has these calls")
    assert site
    return site, *site.adapter.join(*steps)


def _proven(site: Any, route: Any, links: Sequence[Link], inputs: Tensors) -> Serve:
    """The kernel for tensors like these, which has been built and has passed its check."""
    call, candidate = route.call, route.choice.captured
    known: Serve | None = next((x for guard, _, x in route.variants if guard(*inputs)), None)
    if known:
        return known
    site.adapter.check(call, inputs)
    serve = _built(candidate, site.adapter, call, inputs)
    checks = route.safeguards.checks_for((call.op, call.form, call.device))(candidate)
    if not checks.passed:
        _check_in_a_graph(site, call, links, serve, inputs)
        checks.passed = True
    route.variants.append((guard_of(inputs, {}), serve, serve))
    return serve


def _built(candidate: Candidate, adapter: Adapter, call: Call, inputs: Tensors) -> Serve:
    """A graph's choice is for life, so this waits for the build."""
    while True:
        try:
            with capture.aside(call.device):
                return candidate.prepare(adapter, call, None, inputs, wait=False)
        except Building as building:
            building.build.exception()  # which waits. Preparing meets any error again


def _check_in_a_graph(
    site: Any, call: Call, links: Sequence[Link], serve: Serve, inputs: Tensors
) -> None:
    """Merge the same calls in a graph of our own, and hold its replay to the originals' results.

    That proves the kernel on the real weights, and that this driver can replace a node. Nothing has
    yet computed the captured calls' activations, so random ones stand in.
    """
    op, new = call.details, []
    sites = {each.adapter.name: each for each in active.sites}

    def serving(step: Step, merge: Serve) -> Callable[..., Any]:
        def captured(*args: Any, **kwargs: Any) -> Any:
            _, context, tensors = sites[step.adapter.name].read(*args, **kwargs)
            return merge(context, *tensors)

        return captured

    def chain() -> None:
        new.extend(site.adapter.separately([serving(*link) for link in links], op, ours))
        if len(_thread.merged) != len(links):
            raise Declined("the calls did not merge in a trial capture")

    with capture.aside(call.device), torch.no_grad():
        ours, theirs = (_sample(op, inputs) for _ in range(2))
        expected = outputs(op, theirs, site.original(op, theirs))
        _thread.on_trial = site.adapter.name, serve
        try:
            graph_nodes.replay_once(call.device, chain)
        finally:
            _thread.on_trial, _thread.merged = None, ()
        for name, got in outputs(op, ours, new).items():
            if op.disagrees(name, got, expected[name]):
                raise RuntimeError(f"its {name} is not that of the separate calls")


def _sample(op: Any, inputs: Tensors) -> Tensors:
    """The same each time, and without touching the application's random generators."""
    generator, sample = torch.Generator().manual_seed(0), [*inputs]
    for at, (name, like) in enumerate(zip(op.names[0], inputs, strict=True)):
        if at == 0 or name in op.overwrites or not like.is_floating_point():
            sample[at] = new = like.new_empty_strided(like.shape, like.stride())
            if like.is_floating_point():
                new.copy_(torch.randn(like.shape, generator=generator, device="cpu"))
            else:  # an index, which follows the tensor that it indexes
                new.fill_(len(inputs[at - 1]) - 1)
    return tuple(sample)


def _unowned(adapter: Adapter, call: Call, tensors: Tensors, result: Any = None) -> Step:
    """With tensors at the same addresses that keep no memory alive."""

    def alias(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        place = torch_internals.storage_at(storage.data_ptr(), tensor.device, storage.nbytes())
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(place, *layout)

    return Step(
        adapter, call, tuple(map(alias, tensors)), None if result is None else alias(result)
    )
