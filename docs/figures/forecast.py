"""Draw forecast.png from the README's own model."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

HERE = Path(__file__).parent
readme = {}
exec(
    re.search(r"```python\n(.*?)```", (HERE.parents[1] / "README.md").read_text(), re.S)[1], readme
)

low, middle, high = np.quantile(readme["forecast"]["level"].data, [0.05, 0.5, 0.95], axis=0)
figure, axes = plt.subplots(figsize=(7, 2.6), layout="constrained")
for series, label in enumerate(["with a gap", "ends early"]):
    color = f"C{series}"
    axes.fill_between(
        range(len(low)), low[:, series], high[:, series], color=color, alpha=0.2, lw=0
    )
    axes.plot(middle[:, series], color=color, label=f"{label}: level, 90%")
    axes.plot(readme["y"][:, series], "o", color=color)
axes.set(xlabel="t", ylabel="y")
axes.legend(loc="upper left", frameon=False)
figure.savefig(HERE / "forecast.png", dpi=100)
