"""What a GPU's name tells: which declarations of hardware cover it, and its memory bandwidth."""

import re

# Imported results give only the GPU's name. Each architecture's family, and its products.
_ARCHITECTURES = {
    "sm70": ("volta", "v100 v100s"),
    "sm75": ("turing", "t4 2080"),
    "sm80": ("ampere", "a100 a800 a30"),
    "sm86": ("ampere", "a10 a10g a40 a4000 a5000 a6000 3080 3090"),
    "sm89": ("ada lovelace", "l4 l20 l40 l40s 4080 4090"),
    "sm90": ("hopper", "h20 h100 h200 h800 gh200"),
    "sm100": ("blackwell", "b100 b200 gb200"),
    "sm103": ("blackwell", "b300 gb300"),
    "sm120": ("blackwell", "5080 5090"),
    "sm121": ("blackwell", "gb10"),
    "gfx90a": ("cdna2", "mi210 mi250 mi250x"),
    "gfx942": ("cdna3", "mi300a mi300x mi308x mi325x"),
    "gfx950": ("cdna4", "mi350x mi355x"),
}
_ANYWHERE = {"any", "all", "portable", "gpu"}
_PLATFORMS = {"sm": {"nvidia", "cuda"}, "gfx": {"amd", "rocm", "hip"}}
_CAPABILITY = re.compile(r"(?<![a-z0-9])(?:sm|compute)[_ -]?(\d+)[af]?(?![a-z0-9])")
# As rated. Names match whole, since a slice of a GPU gets only a part.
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


def covers(declared: str, hardware: str, model: str) -> bool:
    """As `H100`, `NVIDIA_H100`, `cuda`, `Hopper` and `sm_90a` cover an NVIDIA H100 80GB HBM3."""
    known = {*_words(hardware)}
    named = (arch for arch, (_, names) in _ARCHITECTURES.items() if known & {*names.split()})
    arch = model.partition("-")[0] or next(named, "")
    known |= {arch, *_ARCHITECTURES.get(arch, ("", ""))[0].split()}
    for prefix, platform in _PLATFORMS.items():
        if arch.startswith(prefix) or known & platform:
            known |= platform
    wanted = set(_words(_CAPABILITY.sub(r"sm\1", declared.lower())))
    return bool(wanted) and wanted <= known | _ANYWHERE


def terabytes_per_second(hardware: str, model: str) -> float | None:
    """`model` is empty for imported results. On AMD it decides: a partition keeps the name."""
    name = _words(re.sub(r"-\d+mhz$", "", model) if model.startswith("gfx") else hardware)
    return _TERABYTES_PER_SECOND.get(" ".join(word for word in name if word not in _BRANDS))


def _words(hardware: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", hardware.lower())
