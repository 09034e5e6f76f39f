"""The wait for a first draw, in a fresh process, which is mostly compilation."""

from benchmarks import cold_start
from benchmarks.cases import NUMPYRO
from benchmarks.cold_start import Recipe
from benchmarks.rows import Peer, Row
from benchmarks.suites import hidden_markov, ragged, series

CASES = {
    "volatility": (lambda: series.centred_volatility(3000), 1),
    "garch": (lambda: series.garch(3000), 1),
    "rossi": (lambda: ragged.rossi(1)[0], 1),
    "ragged-panel": (lambda: ragged.panel(100, 1000), 1),
    "hmm": (lambda: hidden_markov.hidden_markov(4), 1 / 2),
}


def model(case, side):
    fitted = CASES[case][0]().fitted[side]
    return lambda: fitted


def rows(full):
    for case, (_, target) in CASES.items() if full else ():
        ours, numpyro = (Recipe(__name__, "model", (case, side)) for side in (0, 1))
        yield Row(f"first-draw {case}", cold_start.SECONDS, ours, {NUMPYRO: Peer(numpyro, target)})
        yield Row(
            f"first-draw programs {case}", cold_start.PROGRAMS, ours, {NUMPYRO: Peer(numpyro)}
        )
