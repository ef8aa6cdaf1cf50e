"""The process in which solutions run, so that a crash or a device fault costs only their job."""

import sys
from multiprocessing.connection import Connection

from fib_apply import cpu_backend
from fib_apply.bench.messages import Order, Plan, Request
from fib_apply.dispatch import switchboard
from fib_apply.errors import UserError
from fib_apply.log import summarise


def prepare_process() -> None:
    """Load flashinfer, on the CPU back end if need be, with its adapters listening."""
    import torch

    if not torch.cuda.is_available():
        cpu_backend.install()
    try:
        import flashinfer  # noqa: F401
    except Exception as error:
        raise UserError(
            f"flashinfer cannot be imported ({summarise(error)}). Without a GPU, install the "
            "`cpu` extra."
        ) from error
    from fib_apply.bench import timing
    from fib_apply.dispatch.candidate import Choice

    torch.set_grad_enabled(False)
    timing.use_side_stream()
    # Chooses nothing, but has the adapters observe plans.
    switchboard.choosers.append(lambda call: Choice())
    switchboard.refresh()


def serve(connection: "Connection[object, object]") -> None:
    request = connection.recv()
    assert isinstance(request, Request)
    try:
        prepare_process()
        from fib_apply import hardware
        from fib_apply.bench.jobs import Planner
        from fib_apply.bench.sweep import Sweep

        device = hardware.default_index()
        planner = Planner(request, small=device == hardware.CPU_INDEX)
        jobs = planner.jobs()
    except (UserError, OSError) as error:
        connection.send(UserError(str(error)))
        return
    name = hardware.identify(device).name
    connection.send(Plan(name, [job.label for job in jobs], planner.borrowed, planner.notes))
    while isinstance(order := connection.recv(), Order):
        connection.send(Sweep(jobs[order.job], request, connection.send).run(order.excluded))


if __name__ == "__main__":
    try:
        serve(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):
        sys.exit(1)  # the driver has gone
