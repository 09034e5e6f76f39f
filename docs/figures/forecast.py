"""Draw forecast.png from the README's own model."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

import scanflow as sf

HERE = Path(__file__).parent
readme = {}
exec(
    re.search(r"```python\n(.*?)```", (HERE.parents[1] / "README.md").read_text(), re.S)[1], readme
)

figure, panels = plt.subplots(1, 2, figsize=(7, 2.6), sharey=True, layout="constrained")
sf.plot(readme["forecast"]["level"], readme["y"], ax=panels)
panels[0].set(title="with a gap", xlabel="t", ylabel="level")
panels[1].set(title="ends early", xlabel="t")
panels[0].legend(loc="upper left", frameon=False)
figure.savefig(HERE / "forecast.png", dpi=100)
