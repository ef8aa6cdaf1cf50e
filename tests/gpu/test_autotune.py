"""FIB_AUTOTUNE beside real graphs."""

import json

APPLICATION = """
import json, torch, flashinfer, fib_apply
weight, graphs, hits = torch.ones(1536, dtype=torch.bfloat16, device="cuda"), [], []

def forward(x):
    for layer in range(6):
        x = flashinfer.rmsnorm(x * 3, weight)
    return x

for rows in (64, 5, 1):
    x, graph = weight.repeat(rows, 1), torch.cuda.CUDAGraph()
    forward(x)
    before = fib_apply.stats()["hits"]
    with torch.cuda.graph(graph):
        graphs.append((graph, x, forward(x)))
    hits.append(fib_apply.stats()["hits"] - before)
for graph, x, result in graphs:
    graph.replay()
    assert torch.allclose(result, x)
forward(weight.repeat(999, 1))
print(json.dumps(hits))
"""


def test_the_first_graph_has_the_winners_and_later_calls_wait_for_the_next_start(python):
    switches = {"FIB_ENABLE_APPLY": 1, "FIB_AUTOTUNE": 1, "FIB_MIN_SPEEDUP": 0}
    runs = [python(APPLICATION, **switches) for _ in range(3)]
    assert [json.loads(each.stdout) for each in runs] == [[6, 6, 6]] * 3
    assert [each.stderr.count("the application pauses") for each in runs] == [1, 1, 0]
