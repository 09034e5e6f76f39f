"""What the MCMC examples share: the command line, the sampler and the plotting helpers."""

import argparse
from pathlib import Path

import jax
import numpy as np
import numpyro
from numpyro.diagnostics import print_summary
from numpyro.infer import MCMC


def positive_int(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def parse_args(description):
    """Read the command line and set up the devices, which must precede any JAX computation."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--num-samples", type=positive_int, default=1000, help="draws per chain")
    parser.add_argument("--num-warmup", type=positive_int, default=500, help="warm-up per chain")
    parser.add_argument("--num-chains", type=positive_int, default=2)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--figure",
        type=Path,
        default=Path("figures", parser.prog).with_suffix(".png"),
        help="where to save the plot (default: %(default)s)",
    )
    args = parser.parse_args()
    numpyro.set_platform("cuda" if args.device == "gpu" else "cpu")
    numpyro.set_host_device_count(args.num_chains)
    return args


def fit(kernel, args, *model_args, report):
    """Run the chains, print a summary of the sites named in `report`, and return the sampler."""
    mcmc = MCMC(
        kernel, num_warmup=args.num_warmup, num_samples=args.num_samples, num_chains=args.num_chains
    )
    mcmc.run(jax.random.key(args.seed), *model_args)
    chains = mcmc.get_samples(group_by_chain=True)
    print_summary({name: chains[name] for name in report})
    print("Divergences:", mcmc.get_extra_fields()["diverging"].sum())
    return mcmc


def plot_band(axes, x, draws, *, color, label, **line_style):
    """Plot the median of `draws` (one row a draw) inside their central 90% interval."""
    low, median, high = np.nanquantile(np.ma.filled(draws * 1.0, np.nan), [0.05, 0.5, 0.95], axis=0)
    axes.fill_between(x, low, high, color=color, alpha=0.2, linewidth=0)
    axes.plot(x, median, color=color, label=label, **line_style)


def save(figure, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)
    print(f"Saved {path}")
