"""Copies a dataset's evidence into `dataset/`, without the records that decide nothing.

    python -m tests.shipping [scratch | selftest.zip]

It takes the place of what was shipped for the same GPU model and form of call, and the rest stays.
Apply makes the same choices afterwards, and no range grows. A standard workload keeps its fastest
record, and so does every size at which nothing wins. With or without a dataset, it stores the
kernels' fingerprints.
"""

import argparse
import itertools
import tempfile
import zipfile
from collections import defaultdict
from pathlib import Path

import orjson

from fib_apply import settings
from fib_apply.data import TraceSet, files
from fib_apply.evidence.pruning import Records
from fib_apply.evidence.records import Evidence
from fib_apply.fingerprint import text_digest
from fib_apply.kernels.launch.catalog import FINGERPRINTS, kernels

MARGIN = settings.DEFAULT_MIN_SPEEDUP


class Sweep(Records):
    def thinned(self, kept: set[int], standard: set[int]) -> set[int]:
        """Without each win that lies between two others, and is no less than the lesser of them."""
        choices = self.choices(kept)
        for found in self.records.values():
            line = sorted((each for each in found if id(each) in kept), key=lambda each: each.rows)
            below = line[0] if line else None
            for each, above in itertools.pairwise(line[1:]):
                wins = zip(*map(_wins, (below, each, above)), strict=True)
                follows = all(MARGIN < min(a, c) <= b for a, b, c in wins)
                if (
                    follows
                    and id(each) not in standard
                    and self.choices(kept - {id(each)}) == choices
                ):
                    kept = kept - {id(each)}
                else:
                    below = each
        return kept


def _wins(each: Evidence) -> tuple[float, float]:
    """What FIB_MIN_SPEEDUP is held against: under capture, and eagerly."""
    return each.device.ratio, max(each.device.ratio, each.host.ratio)


def pruned(lines: list[bytes], standard_uuids: set[str]) -> list[bytes]:
    traces = [orjson.loads(line) for line in lines]
    measured = [Evidence.model_validate(trace["evaluation"]["fib_apply"]) for trace in traces]
    sweeps, kept = defaultdict(lambda: defaultdict(list)), set()
    for trace, each in zip(traces, measured, strict=True):
        sweep = sweeps[str(each.op), each.form, each.digest, each.sweep]
        sweep[trace["workload"]["uuid"], each.rows].append(each)
    for workloads in sweeps.values():
        sweep = Sweep([*itertools.chain(*workloads.values())], MARGIN)
        fastest = {key: min(found, key=lambda x: x.device.ours) for key, found in workloads.items()}
        its = sweep.deciding(set(map(id, fastest.values())))
        standard = {id(each) for (uuid, _), each in fastest.items() if uuid in standard_uuids}
        kept |= its if sweep.has_lengths else sweep.thinned(its, standard)
    return [line for line, each in zip(lines, measured, strict=True) if id(each) in kept]


def fingerprints() -> dict[str, dict]:
    found = {name: kernel.work_out_fingerprint() for name, kernel in kernels().items()}
    return {name: x._asdict() | {"text": text_digest(x.files)} for name, x in found.items()}


def merge(root: Path, into: Path) -> None:
    """Nothing is written if any of it is of another version of a kernel."""
    workloads = TraceSet.from_path(into).workloads.values()
    standard = {each.workload.uuid for each in itertools.chain(*workloads)}
    merged = {}
    for path in sorted((root / "evidence").rglob("*.jsonl")):
        lines, place = [x + b"\n" for _, x in files.read_lines(path)], path.relative_to(root)
        kept = pruned(_shippable(lines), standard)
        earlier = (into / place).read_bytes().splitlines(True) if (into / place).exists() else []
        replaced = set(map(_subject, kept))
        if kept:
            merged[place] = [line for line in earlier if _subject(line) not in replaced] + kept
        print(f"{path.stem}: {len(kept)} of {len(lines)} records")
    for place, lines in merged.items():
        within = place.relative_to("evidence")
        for name in (f"definitions/{within.with_suffix('.json')}", f"workloads/{within}"):
            if not (into / name).exists():
                files.write_atomic(into / name, (root / name).read_bytes())
        files.write_atomic(into / place, b"".join(lines))


def _subject(line: bytes) -> str:
    evidence = orjson.loads(line)["evaluation"]["fib_apply"]
    return f"{evidence['gpu']} {evidence['form']}"


def _shippable(lines: list[bytes]) -> list[bytes]:
    """Without the configurations that do not fit the GPU, or the forms in which any failed."""
    found, left_out = [], set()
    for line in lines:
        trace = orjson.loads(line)
        name, evidence = trace["solution"], trace["evaluation"]["fib_apply"]
        if name not in kernels() or evidence["digest"] != kernels()[name].digest:
            raise SystemExit(f"{name} on {trace['definition']} is not the kernel that is here")
        form = _subject(line)
        configuration = f"{form} {evidence.get('config')}"
        found.append(({form, configuration}, line))
        if "OutOfResources" in trace["evaluation"]["log"]:
            left_out.add(configuration)
        elif trace["evaluation"]["status"] != "PASSED":
            left_out.add(form)
            print(f"{name} failed on {trace['definition']}, so {form} is left out")
    return [line for keys, line in found if not keys & left_out]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path, nargs="?")
    root = parser.parse_args().dataset
    FINGERPRINTS.write_bytes(orjson.dumps(fingerprints(), option=orjson.OPT_INDENT_2) + b"\n")
    with tempfile.TemporaryDirectory() as scratch:
        if root and root.is_file():
            with zipfile.ZipFile(root) as archive:
                archive.extractall(scratch)
            root = Path(scratch, "dataset")
        if root and not (root / "evidence").is_dir():
            raise SystemExit("it holds no evidence. A selftest with --quick stores none")
        if root:
            merge(root, settings.SHIPPED_DATASET)


if __name__ == "__main__":
    main()
