"""Lets a row's programs pass over it together, round after round, within one launch.

A ticket stands for a share of a round, and a round has as many shares as the row has programs. A
program waits only for lower tickets, which running programs hold, so nothing depends on how many
run at once. One that starts late joins the round of its ticket, from the notes of the one before.
Those stay intact until that ticket is finished, since rounds take turns on two sets of notes.
"""

import triton
import triton.language as tl

from fib_apply.kernels import amd

# The counter's low half is the tickets taken, and its high half the shares finished.
FINISHED = tl.constexpr(1 << 16)
TALLIES = tl.constexpr(32)  # in a round's notes: each share's 16 words, after those of the round


@triton.jit
def first_ticket(counter):  # type: ignore[no-untyped-def]
    return tl.atomic_add(counter, 1, sem="relaxed") % FINISHED


@triton.jit
def hand_in(counter):  # type: ignore[no-untyped-def]
    """Ends a share. Returns the next ticket, and how many shares are finished."""
    amd.await_stores()
    both = tl.atomic_add(counter, FINISHED + 1, sem="acq_rel")
    return both % FINISHED, both // FINISHED + 1


@triton.jit
def await_round(counter, ticket, finished):  # type: ignore[no-untyped-def]
    """The number of the ticket's round, once all earlier ones are over."""
    number = ticket // tl.num_programs(0)
    while finished < number * tl.num_programs(0):
        tl.debug_barrier()
        finished = tl.atomic_add(counter, 0, sem="acquire") // FINISHED
    return number
