"""What leaves the machine says nothing of it."""

import socket

import pytest

from fib_apply.selftest.archive import Scrubber


@pytest.fixture
def scrub(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", "/mnt/people/Ada King")
    monkeypatch.setenv("USER", "aking")
    monkeypatch.setenv("FIB_DATASET_PATH", "/srv/our model/tuned")
    monkeypatch.setattr(socket, "gethostname", lambda: "node17.lab.example")
    return Scrubber(tmp_path)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            'File "/mnt/people/Ada King/v/lib/python3.12/site-packages/torch/a.py", line 3',
            'File "torch/a.py", line 3',
        ),
        ("No such file: '/data/secret plans/x.json'", "No such file: '<path>'"),
        ("cannot open /srv/our model/tuned/evidence: denied", "cannot open <path>: denied"),
        ("cc -I/opt/acme/include -L/opt/acme ../acme/a.c", "cc -I<path> -L<path> <path>"),
        ("loc(/builds/acme/k.py:12:3) in ~bob/x", "loc(<path>:12:3) in <path>"),
        ("[node17:4412] AKing on node17.lab.example", "[<name>:4412] <name> on <name>"),
        ("torchinductor_aking making", "torchinductor_<name> making"),
        ("10.1.2.3:80 fe80::1c2:3:4 a@b.org", "<address>:80 <address> <address>"),
        ("see https://git.acme.example/x GPU-0a1b2c3d-11", "see <address> <address>"),
        ("3/4 of them, 1e-6 and/or 2.11.0+cu130 / 7", "3/4 of them, 1e-6 and/or 2.11.0+cu130 / 7"),
    ],
)
def test_paths_names_and_addresses_go(scrub, text, expected):
    assert scrub(text) == expected
