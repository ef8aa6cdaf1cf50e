"""Finds the folder that a user means by a model, downloading it if need be."""

import os
from pathlib import Path

from huggingface_hub import errors, snapshot_download

from fib_apply.demo.checkpoint import read_config
from fib_apply.errors import UserError

NEEDED = ["*.json", "*.jinja", "tokenizer.model", "merges.txt", "model*.safetensors"]
CAUSES = {  # the first that fits
    errors.HFValidationError: "it is neither a folder nor a name such as owner/model",
    errors.GatedRepoError: "it is gated; accept its terms on the hub, then run `hf auth login`",
    errors.RepositoryNotFoundError: "it is no folder, and the hub shows you no model of that name",
    errors.LocalEntryNotFoundError: "it is no folder and not cached, and the hub cannot be reached",
}


def folder_of(model: str) -> Path:
    if os.path.isdir(folder := os.path.expanduser(model)):
        return Path(folder)
    read_config(_download(model, ["config.json"]))  # refuses before gigabytes are fetched
    return _download(model, NEEDED)


def _download(model: str, patterns: list[str]) -> Path:
    try:
        return Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns="*/*"))
    except Exception as error:  # the client's are of many kinds
        known = (text for kind, text in CAUSES.items() if isinstance(error, kind))
        cause = next(known, " ".join(str(error).split()))
        raise UserError(f"cannot get {model!r}: {cause}") from error
