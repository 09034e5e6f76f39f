"""What a user waits for: `sf.fit` beside stock NUTS on the best forms of the same model."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import factor, sample
from numpyro.infer import init_to_median

from benchmarks import whole_fit
from benchmarks.cases import BY_HAND, NUMPYRO
from benchmarks.rows import Peer, Row
from benchmarks.suites import gaussian, hidden_markov, ragged, whitened
from benchmarks.suites.gaussian import DYNAMAX
from benchmarks.whole_fit import OURS, Job

CENTRED, NON_CENTRED = whitened.FORMS
# NumPyro's scan takes minutes for the S&P 500 if centred, and for the hidden Markov model.
PEERS = {
    "nile": (CENTRED, NON_CENTRED, DYNAMAX),
    "walk-counts-1000": (CENTRED, NON_CENTRED),
    "sp500": (NON_CENTRED,),
    "hmm": (DYNAMAX,),
    "rossi": (NUMPYRO, BY_HAND),
}


def _nile_with_dynamax(y):
    start = sample("mean", dist.Normal(1000, 200))
    sd, noise = sample("sd", dist.HalfNormal(100)), sample("noise", dist.HalfNormal(300))
    one = jnp.eye(1)
    factor("y", gaussian.kalman(y[:, None] - start, one, sd[None], one, noise[None]))


def job(case, form):
    if case == "rossi":
        rossi = ragged.rossi(1)[0]
        model = {OURS: rossi.ours, NUMPYRO: rossi.numpyro, BY_HAND: rossi.by_hand}[form]
        # In the second data set, every third person is censored in place of an arrest.
        return Job(model, (rossi.data, rossi.data * (np.arange(rossi.data.shape[1]) % 3 > 0)))
    if case == "hmm":
        hmm = hidden_markov.hidden_markov(4)
        # From a uniform start, stock NUTS often ends in a mode with swapped labels.
        model = hmm.ours if form == OURS else hmm.by_hand
        return Job(model, (hmm.data, hmm.data[::-1]), init_strategy=init_to_median)
    written = whitened.CASES[case][0]()
    data = written.keywords["y"], written.keywords["y"][::-1]
    if form == DYNAMAX:
        return Job(_nile_with_dynamax, data)
    written = partial(written, whitened.FORMS.get(form, form))
    return Job(lambda y: written(y=y), data, "x" if form != OURS or case == "nile" else None)


def rows(full):
    for case, forms in PEERS.items() if full else ():
        for name, measure, target in (
            ("whole", whole_fit.COLD, 2.5),
            ("second", whole_fit.SECOND, 10),
        ):
            peers = {form: Peer((__name__, case, form), 1 / target) for form in forms}
            yield Row(f"{name}-fit {case}", measure, (__name__, case, OURS), peers)
