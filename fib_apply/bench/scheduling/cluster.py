"""Workers on the nodes of a Ray cluster: a `LocalWorker` in an actor, for each GPU."""

import contextlib
import importlib
import os
import threading
from collections.abc import Iterator
from typing import Any

from fib_apply.bench.scheduling.messages import Hello
from fib_apply.bench.scheduling.workers import LocalWorker, Lost, Worker
from fib_apply.errors import UserError
from fib_apply.log import summarise


@contextlib.contextmanager
def workers_at(address: str) -> Iterator[list[Worker]]:
    """One for each GPU, or for each node if there are no GPUs at all."""
    try:
        import ray
    except ImportError:
        raise UserError("--ray needs Ray: install the `ray` extra") from None
    with contextlib.ExitStack() as connection:
        if not ray.is_initialized():  # an application that has called `ray.init` keeps its own
            try:
                ray.init(address, logging_level="WARNING")
            except (ConnectionError, ValueError, RuntimeError) as error:
                raise UserError(f"Ray cannot be reached: {summarise(error)}") from error
            connection.callback(ray.shutdown)
        nodes = [node for node in ray.nodes() if node["Alive"]]
        gpus = [node for node in nodes for _ in range(int(node["Resources"].get("GPU", 0)))]
        yield [_RemoteWorker(ray, node["NodeID"], bool(gpus)) for node in gpus or nodes]


class _Actor(LocalWorker):
    def __init__(self) -> None:
        """Ray hides a node's other GPUs, unless a cluster has told it not to."""
        own = ",".join(map(str, importlib.import_module("ray").get_gpu_ids()))
        names = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
        unset = (name for name in names if own and os.environ.get(f"RAY_EXPERIMENTAL_NOSET_{name}"))
        super().__init__(**dict.fromkeys(unset, own))


class _RemoteWorker:
    def __init__(self, ray: Any, node: str, on_gpu: bool) -> None:
        # Tied to its node, so that a lost node is an error and not an endless wait for a GPU.
        place = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=False)
        options = {"num_cpus": 0, "num_gpus": int(on_gpu), "scheduling_strategy": place}
        self._ray, self._actor_class = ray, ray.remote(_Actor).options(**options)
        self._actor: Any = None
        self._closed, self._lock = False, threading.Lock()

    def start(self) -> Hello:
        with self._lock:
            if self._actor is None and not self._closed:
                self._actor = self._actor_class.remote()
        hello: Hello = self._call("start")
        return hello

    def send(self, message: object) -> None:
        self._call("send", message)

    def receive(self, timeout: float | None) -> Any:
        return self._call("receive", timeout)

    def retire(self) -> None:
        self._call("retire")

    def close(self) -> None:
        self._closed = True
        self._dismiss()

    def _call(self, method: str, *arguments: Any) -> Any:
        if (actor := self._actor) is None:
            raise Lost("the run has been stopped")
        try:
            return self._ray.get(getattr(actor, method).remote(*arguments))
        except self._ray.exceptions.RayError as error:
            self._dismiss()
            raise Lost(summarise(error)) from error

    def _dismiss(self) -> None:
        """Its supervisor sees the actor go, and ends whatever is running."""
        with self._lock:
            actor, self._actor = self._actor, None
            if actor is not None:
                self._ray.kill(actor)
