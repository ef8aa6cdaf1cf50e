"""GPUs' rated memory bandwidth. Names match whole, since a slice of a GPU gets only a part."""

import re

_TERABYTES_PER_SECOND = {
    "a100 sxm4 40gb": 1.555,
    "a100 sxm4 80gb": 2.039,
    "a100 80gb pcie": 1.935,
    "a800 sxm4 80gb": 2.039,
    "l40s": 0.864,
    "h100 pcie": 2.0,
    "h100 80gb hbm3": 3.35,
    "h100 nvl": 3.9,
    "h200": 4.8,
    "b200": 8.0,
    "mi300x": 5.3,
    "mi325x": 6.0,
    "mi350x": 8.0,
    "mi355x": 8.0,
    "gfx942 304cu 192gib": 5.3,
    "gfx942 304cu 256gib": 6.0,
    "gfx950 256cu 288gib": 8.0,
}
_BRANDS = ("nvidia", "amd", "instinct")


def words(hardware: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", hardware.lower())


def terabytes_per_second(hardware: str, model: str) -> float | None:
    """`model` is empty for imported results. On AMD it decides: a partition keeps the name."""
    name = words(re.sub(r"-\d+mhz$", "", model) if model.startswith("gfx") else hardware)
    return _TERABYTES_PER_SECOND.get(" ".join(word for word in name if word not in _BRANDS))
