"""Tokens a second of an unedited engine: alone, with fib_apply's caches empty, and with them full.

    python -m tests.benchmarks.engine llama3-8b

It needs a GPU, and `python/minisgl` of sgl-project/mini-sglang at 20fcd7f on PYTHONPATH. The first
run only fills the engine's and flashinfer's own caches, which both sides then share. The mixture
of experts also needs two functions of sgl_kernel, for which `stand_ins/` is put on the path.
"""

import argparse
import json
import math
import operator
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.benchmarks import engine_run

SWITCHES = {
    "default": {"FIB_ENABLE_APPLY": "1"},
    "all": {"FIB_ENABLE_APPLY": "1", "FIB_PATCH_TORCH": "1", "FIB_APPLY_SAMPLING": "1"},
}
SWITCHES["autotune"] = SWITCHES["all"] | {"FIB_AUTOTUNE": "1"}
RUNS = "first,stock,all-cold,all-warm,default-cold,default-warm,stock"


def run(model, side, folder, rivals=0):
    """Each set of switches has caches of its own, which a cold run empties."""
    name, _, state = side.partition("-")
    out, caches, environment, prefix = folder / "row.json", folder / name, dict(os.environ), []
    paths = [environment.get("PYTHONPATH", ""), str(Path(__file__).with_name("stand_ins"))]
    environment["PYTHONPATH"] = os.pathsep.join(paths)
    if state == "cold":
        shutil.rmtree(caches, ignore_errors=True)
    if state:
        environment |= SWITCHES[name] | {"TRITON_CACHE_DIR": str(caches / "triton")}
        environment["FIB_CACHE_PATH"] = str(caches / "fib")
        environment.setdefault("FIB_DATASET_PATH", str(caches / "dataset"))
        prefix = [sys.executable, "-m", "fib_apply", "exec", "--"]
    command = [*prefix, sys.executable, engine_run.__file__, model, out, str(time.time())]
    command.append(str(rivals))
    subprocess.run(command, env=environment, check=True, stdout=sys.stderr)
    return {"side": side, **json.loads(out.read_text())}


def table(rows):
    stock = [row for row in rows if row["side"] == "stock"] or rows[:1]
    usual = {name: statistics.mean(row[name] for row in stock) for name in engine_run.PHASES}
    usual_steps = [*map(statistics.mean, zip(*(row["steps"] for row in stock), strict=True))]
    facts = [f"A step of {batch}" for batch in engine_run.BATCHES]
    facts += ["Start", "Slowest step", "Most added to a step", "Longest launch", "Logits differ by"]
    yield f"| Run | {' | '.join([*usual, *facts])} | Served by | All built by |"
    yield "|---" * (len(usual) + len(facts) + 3) + "|"
    for row in rows:
        cells = [row["side"], *(f"{row[n]:.0f} ({row[n] / usual[n]:.2f}x)" for n in usual)]
        added = max(map(operator.sub, row["steps"], usual_steps))
        cells += [f"{each * 1e3:.2f} ms" for each in row["decoding"]]
        cells.append(f"{row['start']:.1f} s")
        cells += [f"{each:.2f} s" for each in (max(row["steps"]), added, max(row["launching"]))]
        theirs = stock[0]["logits"]
        cells.append(f"{math.dist(row['logits'], theirs) / math.hypot(*theirs):.1%}")
        cells += [f"{row[name]:.0f} s" if name in row else "" for name in ("served by", "built by")]
        yield f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=engine_run.MODELS)
    parser.add_argument("--runs", default=RUNS, help=f"in order (default: {RUNS})")
    parser.add_argument("--rivals", default=0, help="busy loops that share the engine's core")
    parser.add_argument("--json", type=Path, help="a file for every run's figures")
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        for side in options.runs.split(","):
            rows.append(run(options.model, side, Path(folder), options.rivals))
            if options.json:
                options.json.write_text(json.dumps(rows))
    print(*table(rows), sep="\n")


if __name__ == "__main__":
    main()
