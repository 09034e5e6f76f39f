"""The wheel, the sdist and a git URL each install the whole package, and it runs elsewhere."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
from artifacts.commands import ROOT, run

pytestmark = pytest.mark.artifacts

README_MODEL = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
HIDE_ARVIZ = "import sys; sys.modules.update(arviz=None, arviz_base=None, xarray=None)\n"
AFTERWARDS = """
print(sf.__file__)
try:
    print(posterior.to_arviz(jax.random.key(2)).log_likelihood["y"].shape[::2])
except ImportError as error:
    print(error)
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


@pytest.fixture
def install(sources, tmp_path):
    # The dependencies come from the test environment; the working directory is searched first.
    pip_install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-cache-dir"]
    return lambda kind: run(*pip_install, "--target", tmp_path, sources[1][kind], cwd=tmp_path)


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_the_whole_package_is_installed_and_nothing_else(kind, install, sources, tmp_path):
    install(kind)
    assert files_of(tmp_path / "scanflow") == files_of(sources[0] / "scanflow")
    assert (tmp_path / "scanflow" / "py.typed").exists()
    assert {path.name.split("-")[0] for path in tmp_path.iterdir()} == {"scanflow"}


@pytest.mark.parametrize("has_arviz", [True, False])
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_the_readme_model_runs_outside_the_checkout(kind, has_arviz, install, tmp_path):
    install(kind)
    program = ("" if has_arviz else HIDE_ARVIZ) + README_MODEL + AFTERWARDS
    *_, forecast, location, last = run(sys.executable, "-c", program, cwd=tmp_path).splitlines()

    assert Path(location).parent.samefile(tmp_path / "scanflow")
    # Each series goes on from its last value, at the pace of both together: 5.4 in 12 steps.
    expected = np.array([4.5, 0.8]) + 5.4 / 12 * np.array([4, 8])
    assert np.array(forecast.strip("[]").split(), float) == pytest.approx(expected, abs=0.3)
    assert last == "(4, 10)" if has_arviz else "pip install arviz" in last
