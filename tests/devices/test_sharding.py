"""A panel sharded by subject, against the same on one device."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SCRIPT = [sys.executable, str(Path(__file__).with_name("sharded_panel.py"))]


def start(*arguments):
    return subprocess.Popen(
        [*SCRIPT, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(*processes):
    try:
        return [process.communicate(timeout=600)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize(
    ("axes", "cases"),
    [
        ("Auto", "plate-recurrence-blocks plate-hidden plate-integrated map-positive map-hidden"),
        ("Explicit", "plate-recurrence-blocks plate-latent-fit plate-hidden-gathers"),
        ("Explicit", "map-recurrence-bare map-latent-fit map-integrated plate-positive-bare"),
    ],
)
def test_several_devices(axes, cases):
    (output,) = finish(start(axes, *cases.split()))
    assert output.count("agrees") == len(cases.split()), output


def test_an_accelerated_plate_on_an_explicit_axis_is_refused():
    (output,) = finish(start("Explicit", "plate-integrated"))
    assert "site 'x' cannot be accelerated" in output and "use sf.map" in output


def test_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    cases = "plate-latent", "map-recurrence"
    for output in finish(*(start("Auto", *cases, "--join", address, rank) for rank in "01")):
        assert output.count("agrees") == len(cases), output
