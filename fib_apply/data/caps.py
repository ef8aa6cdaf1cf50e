"""How many workloads one definition may have, and how many bytes of blobs."""

from typing import NamedTuple

from fib_apply.log import warn_once
from fib_apply.settings import BLOB_MIB, WORKLOADS, number


class Caps(NamedTuple):
    workloads: int
    blob_mib: int

    @classmethod
    def read(cls) -> "Caps":
        whole = "a whole number"
        return cls(number(WORKLOADS, int, 10_000, whole), number(BLOB_MIB, int, 4096, whole))

    def admit(self, definition: str, size: int, workloads: int, blob_bytes: int) -> bool:
        """Whether a workload with a blob of `size` bytes may join those that are there."""
        totals = workloads + 1, size and (blob_bytes + size) / 2**20
        for variable, total, cap in zip((WORKLOADS, BLOB_MIB), totals, self, strict=True):
            if total > cap:
                warn_once(
                    f"{definition} has reached {variable}={cap}, so its new workloads are not "
                    "traced. Raise that to keep more.",
                    cause=variable,
                )
                return False
        return True
