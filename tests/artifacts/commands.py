"""Run programs as a user would: from the command line, in another directory."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run(*command, cwd):
    """The standard output of a command that must succeed."""
    finished = subprocess.run(
        command, cwd=cwd, env=os.environ | {"MPLBACKEND": "Agg"}, capture_output=True, text=True
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout
