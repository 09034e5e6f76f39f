"""What a user waits for: `sf.fit` beside stock NUTS on the best forms of the same model."""

from functools import partial

import numpy as np
import numpyro.distributions as dist
from numpyro import sample
from numpyro.infer import init_to_median

from benchmarks import whole_fit
from benchmarks.cases import BY_HAND, NUMPYRO
from benchmarks.rows import Peer, Row
from benchmarks.suites import hidden_markov, ragged, whitened
from benchmarks.suites.gaussian import DYNAMAX, level_filter
from benchmarks.whole_fit import OURS, Job

CENTRED, NON_CENTRED = whitened.FORMS
MEASURES = {"whole": (whole_fit.COLD, 2.5), "second": (whole_fit.SECOND, 10)}
# For a series, the better of the two forms; the `sampling` rows have both. NumPyro's scan takes
# minutes for the hidden Markov model.
PEERS = {
    "nile": (NON_CENTRED, BY_HAND),
    "walk-counts-1000": (CENTRED,),
    "sp500": (NON_CENTRED,),
    "hmm": (DYNAMAX,),
    "rossi": (NUMPYRO, BY_HAND),
}


def _filtered_nile(y):
    mean, sd = sample("mean", dist.Normal(1000, 200)), sample("sd", dist.HalfNormal(100))
    level_filter(y - mean, sd, sample("noise", dist.HalfNormal(300)))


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
        return Job(
            model, (hmm.data, hmm.data[::-1]), "state" if form == OURS else None, init_to_median
        )
    written = whitened.CASES[case][0]()
    data = written.keywords["y"], written.keywords["y"][::-1]
    if (case, form) == ("nile", BY_HAND):
        return Job(_filtered_nile, data)
    written = partial(written, whitened.FORMS.get(form, form))
    return Job(lambda y: written(y=y), data, "x" if form != OURS or case == "nile" else None)


def rows(full):
    for case, forms in PEERS.items() if full else ():
        for name, (measure, target) in MEASURES.items():
            peers = {form: Peer((__name__, case, form), 1 / target) for form in forms}
            yield Row(f"{name}-fit {case}", measure, (__name__, case, OURS), peers)
