"""The wheel, the sdist and a git URL each install the whole package, and it runs elsewhere."""

import sys
from pathlib import Path

import pytest
from artifacts.commands import ROOT, run
from scipy import stats

pytestmark = pytest.mark.artifacts

PROGRAM = """
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer.util import log_density
import scanflow as sf

def step(_, y):
    sf.break_if(y < 0)
    return None, numpyro.sample("y", dist.Normal(), obs=y)

def model():
    sf.scan(step, None, np.array([0.5, 1.5, -1.0, 9.0]))

print(sf.__file__)
print(log_density(model, (), {}, {})[0])
"""


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """What pip can install from, all made from a clone so that the checkout stays clean."""
    clone = tmp_path_factory.mktemp("clone")
    run("git", "clone", ROOT, clone, cwd=clone)
    run(sys.executable, "-m", "build", cwd=clone)
    (wheel,), (sdist,) = clone.glob("dist/*.whl"), clone.glob("dist/*.tar.gz")
    return clone, {"wheel": wheel, "sdist": sdist, "git": f"git+{clone.as_uri()}"}


def files_of(package):
    return {
        path.relative_to(package) for path in package.rglob("*") if path.suffix in (".py", ".typed")
    }


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_package_installs_and_runs_outside_the_checkout(kind, sources, tmp_path):
    clone, requirements = sources
    # The dependencies come from the test environment; the working directory is searched first.
    pip_install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-cache-dir"]
    run(*pip_install, "--target", tmp_path, requirements[kind], cwd=tmp_path)
    location, density = run(sys.executable, "-c", PROGRAM, cwd=tmp_path).splitlines()

    installed = Path(location).parent
    assert installed.samefile(tmp_path / "scanflow")
    assert files_of(installed) == files_of(clone / "scanflow")
    assert (installed / "py.typed").exists()
    assert {path.name.split("-")[0] for path in tmp_path.iterdir()} == {"scanflow"}
    assert float(density) == pytest.approx(stats.norm.logpdf([0.5, 1.5]).sum())
