"""FIB_LOG_LEVEL, and the table at exit."""

import re

import pytest

from tests.records import marked, measured, store


@pytest.mark.parametrize(
    ("level", "setup", "expected"),
    [
        ("", "", "warning\n"),
        ("error", "", ""),
        ("info", "", "info\nwarning\n"),
        ("info", "logging.basicConfig(format='app %(message)s')", "app info\napp warning\n"),
    ],
)
def test_a_message_appears_once_and_through_the_applications_handler(
    python, level, setup, expected
):
    source = f"""
        import logging, fib_apply
        {setup}
        for name in ("debug", "info", "warning"):
            getattr(logging.getLogger("fib_apply"), name)(name)
    """
    assert python(source, FIB_LOG_LEVEL=level).stderr == expected


def test_each_process_ends_with_a_table_of_its_own_calls(python, dataset_path):
    store(dataset_path, [marked(1)], [measured(marked(1), 2)])
    source = """
        import multiprocessing, fib_apply
        from tests.records import ones

        scale = fib_apply.apply("scale_w4")(lambda x, factor: x * factor + 1)
        for rows in (2, 2, 2, 9):
            scale(ones(rows), 1.0)
        for _ in range(2):
            scale(ones(2, requires_grad=True), 1.0)
        for target in (lambda: fib_apply.apply("absent")(lambda: None)(), int):
            worker = multiprocessing.get_context("fork").Process(target=target)
            worker.start()
            worker.join()
    """
    log = re.sub(" +", " ", python(source, FIB_ENABLE_APPLY=1, FIB_LOG_LEVEL="info").stderr)
    assert re.findall(r"Call Hits Misses Declined Reasons\n (.*)", log) == [
        "apply 0 0 1 the definition is not in the dataset (1)",
        "apply 3 1 2 gradients are needed (2)",
    ]
