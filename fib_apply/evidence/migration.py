"""Carries over the records of earlier releases."""

from collections.abc import Mapping
from typing import Any

# By an op's kind, the constants that it gained, with the values that records without them mean.
ADDED_CONSTANTS: dict[str, dict[str, Any]] = {"gqa_paged_decode": {"alibi": False, "kv_dtype": ""}}

# From the start of a digest of a kernel's text to the fingerprint of code with the same binaries.
FINGERPRINT_OF_TEXT = {
    "aae69c5289735492": "778125898b74fb0a6a67782c",  # activation
    "c39dee12d95cf847": "1b1379ac43d20074ba5a4ba2",  # append
    "ed5ae2c0c603faa8": "c1549f88a377e9af73ff89c7",  # gemm
    "1edcec375c00af46": "e496e5ec65bdc050d49474ef",  # gqa_decode
    "03e6a9e89a420590": "12f3d1ae511298e6da81e392",  # grouped_gemm
    "4210e1ef647b6aba": "2ddd9e0e6687f606bd71ee23",  # layernorm
    "f8080e461db70dc2": "b19f82552956b421017186f5",  # merge
    "9bfb0f48b249cd16": "b2e1a7ef21f3ccbaf5d9eced",  # mla
    "a7de20a8b823174f": "22bf6b2cd81cfc5278ead376",  # prefill
    "5ef0f28e67ed5c79": "a3a13e8a166a817ac9b0a04f",  # rmsnorm
    "996b21d4eae1e20b": "93fa7f24f71e884f0366b13c",  # rope
    "48e3e553b77f1fcf": "fc75599864236a3dff513321",  # single_decode
}
# Of those, the kernels whose binaries are the same only on NVIDIA: attention and the dense product.
CHANGED_ON_AMD = ("ed5ae2c0", "1edcec37", "9bfb0f48", "a7de20a8", "48e3e553")


def fingerprint_of(digest: str, gpu_model: str) -> str:
    if gpu_model.startswith("gfx") and digest.startswith(CHANGED_ON_AMD):
        return digest
    return FINGERPRINT_OF_TEXT.get(digest[:16], digest)


def completed(constants: Mapping[str, Any]) -> dict[str, Any]:
    """An op's stored constants, as the op has them today."""
    added = ADDED_CONSTANTS.get(str(constants.get("kind")), {})
    first = {name: value for name, value in constants.items() if name not in added}
    return first | {name: constants.get(name, value) for name, value in added.items()}


def identity(constants: Mapping[str, Any]) -> dict[str, Any]:
    """The same for an op in every release, as keys and the uuids of workloads must be."""
    added = ADDED_CONSTANTS.get(str(constants.get("kind")), {})
    return {name: value for name, value in constants.items() if (name, value) not in added.items()}
