"""The wheel, the sdist and a git URL each install the whole package, and it runs elsewhere."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
from artifacts.commands import ROOT, run

pytestmark = pytest.mark.artifacts

README_MODEL = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
BEFORE_PLOT, _, PLOT = README_MODEL.strip().rpartition("\n")
HIDE_OPTIONAL = """
import sys
sys.modules.update(dict.fromkeys(["arviz", "arviz_base", "xarray", "matplotlib", "pandas"]))
"""
AFTERWARDS = f"""
print(forecast["level"].mean(0)[-1])
print(sf.__file__)
for call in (
    lambda: len({PLOT}.lines),
    lambda: posterior.to_arviz(2).log_likelihood["y"].shape[::2],
):
    try:
        print(call())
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


def expected_last_level():
    """The README's model is jointly normal, so condition the 15th level on the data."""
    y = eval(re.search(r"^y = (.*)", README_MODEL, re.M)[1])
    steps, seen = np.arange(1, 16), np.flatnonzero(~np.isnan(y))
    levels = np.outer(steps, steps) + 0.3**2 * np.minimum.outer(steps, steps)
    data = levels[np.ix_(seen, seen)] + 0.2**2 * np.eye(len(seen))
    return levels[-1, seen] @ np.linalg.solve(data, y[seen])


@pytest.mark.parametrize("has_optional", [True, False])
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_the_readme_model_runs_outside_the_checkout(kind, has_optional, install, tmp_path):
    install(kind)
    program = ("" if has_optional else HIDE_OPTIONAL) + BEFORE_PLOT + AFTERWARDS
    level, location, plot, arviz = run(sys.executable, "-c", program, cwd=tmp_path).splitlines()

    assert Path(location).parent.samefile(tmp_path / "scanflow")
    assert float(level) == pytest.approx(expected_last_level(), abs=0.15)
    if has_optional:
        assert (plot, arviz) == ("2", "(4, 7)")
    else:
        assert "pip install matplotlib" in plot and "pip install arviz" in arviz
