"""Address spaces that know their bounds."""

import numpy as np

from .errors import Fault


class Memory:
    def __init__(self, name, regions):
        self.name = name
        self.regions = regions  # (first address, array of bytes)

    @classmethod
    def uninitialised(cls, name, size):
        """Reads as NaN in every float format."""
        return cls(name, [(0, np.full(size, 0xFF, np.uint8))])

    def load(self, addresses, size, active):
        """`size` bytes for each lane; zeros for the inactive ones."""
        data = np.zeros((len(addresses), size), np.uint8)
        for content, lanes, offsets in self._locate(addresses, size, active):
            data[lanes] = content[offsets]
        return data

    def store(self, addresses, data, active):
        for content, lanes, offsets in self._locate(addresses, data.shape[1], active):
            content[offsets] = data[lanes]

    def load_uniform(self, address, size):
        return self.load(np.array([address], np.int64), size, np.ones(1, bool)).tobytes()

    def _locate(self, addresses, size, active):
        left = active
        for base, content in self.regions:
            lanes = left & (addresses >= base) & (addresses <= base + len(content) - size)
            if lanes.any():
                yield content, lanes, (addresses[lanes] - base)[:, None] + np.arange(size)
                left = left & ~lanes
                if not left.any():
                    return
        if left.any():
            lane = left.argmax()
            raise Fault(f"{self.name} access out of bounds at {addresses[lane]:#x}, lane {lane}")
