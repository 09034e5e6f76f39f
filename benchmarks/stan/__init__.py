"""Three of the everyday jobs in Stan, run through CmdStanPy."""

import logging
import os
import re
import shutil
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
JOBS = sorted(path.stem for path in HERE.glob("*.stan"))


def _seconds_of_children():
    times = os.times()
    return times.children_user + times.children_system


def fit(job, data, seed, chains, warmup, draws):
    """CPU seconds to compile, to sample, and to sample after warm-up; and the parameters."""
    from cmdstanpy import CmdStanModel

    logging.getLogger("cmdstanpy").disabled = True
    sizes = dict(zip("TN", data["y"].shape, strict=False))
    with tempfile.TemporaryDirectory() as folder:
        start = _seconds_of_children()
        source = shutil.copy(HERE / f"{job}.stan", folder)
        model = CmdStanModel(stan_file=source, stanc_options={"O1": True})
        compiled = _seconds_of_children()
        # One chain runs at a time, so that the time that Stan reports for it is CPU time.
        result = model.sample(
            data | sizes,
            chains=chains,
            parallel_chains=1,
            seed=seed,
            iter_warmup=warmup,
            iter_sampling=draws,
            output_dir=folder,
            show_progress=False,
        )
        sampled = _seconds_of_children()
        variables = result.stan_variables()
        reports = "".join(file.read_text() for file in Path(folder).glob("*.csv"))
    parameters = {n: x.reshape(chains, draws) for n, x in variables.items() if n[0] != "x"}
    after_warmup = sum(map(float, re.findall(r" ([\d.]+) seconds \(Sampling\)", reports)))
    return compiled - start, sampled - compiled, after_warmup, parameters
