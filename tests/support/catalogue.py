"""One example of every distribution class, as a function of a scalar that varies in time.

Each mixes that scalar with a constant of width three, the case in which a loop of length three
can mistake one axis for the other.
"""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as d
from jax.nn import sigmoid

REALS = np.array([-0.5, 0.2, 1.1], "f")
POSITIVES = np.array([0.7, 1.5, 2.5], "f")
FRACTIONS = np.array([0.2, 0.3, 0.5], "f")
COUNTS = np.array([3, 5, 8], "i")
FLAGS = np.array([True, False, True])
CORRELATION = np.array([[1, 0.3, 0.1], [0.3, 1, -0.2], [0.1, -0.2, 1]], "f")
TRIL = np.linalg.cholesky(CORRELATION)
ADJACENCY = 1 - np.eye(3, dtype="f")


def positive(v):
    return 1 + jnp.exp(v)


def _named(names, *arguments):
    """Classes with one signature; an argument that is a function is applied to the scalar."""

    def example(name):
        return lambda v: getattr(d, name)(*(a(v) if callable(a) else a for a in arguments))

    return {name: example(name) for name in names.split()}


def _real(v):
    return v


def _reals(v):
    return v + REALS


def _positives(v):
    return positive(v) * POSITIVES


def _fractions(v):
    return sigmoid(v + REALS)


def _simplex(v):
    return _fractions(v) / _fractions(v).sum()


def _normals(v):
    return d.Normal(v, POSITIVES)


def _gammas(v):
    return d.Gamma(positive(v), POSITIVES)


def _poissons(v):
    return d.Poisson(_positives(v))


def _choice(v):
    return d.Categorical(logits=v * REALS)


CATALOGUE = {
    **_named("Cauchy Gumbel Laplace Levy LogNormal Logistic Normal", _real, POSITIVES),
    **_named("SoftLaplace VonMises", _real, POSITIVES),
    **_named("Beta Gamma GammaPoisson Gompertz InverseGamma Kumaraswamy", positive, POSITIVES),
    **_named("NegativeBinomial2 Pareto Weibull", positive, POSITIVES),
    **_named("Chi2 Dirichlet Exponential HalfCauchy HalfNormal Poisson", _positives),
    **_named("BernoulliLogits CategoricalLogits Delta GeometricLogits", _reals),
    **_named("ProjectedNormal Unit", _reals),
    **_named("BernoulliProbs GeometricProbs", _fractions),
    **_named("CategoricalProbs", _simplex),
    **_named("AsymmetricLaplace AsymmetricLaplaceQuantile", _real, POSITIVES, FRACTIONS),
    **_named("BetaBinomial BetaNegativeBinomial", positive, POSITIVES + 2, COUNTS),
    **_named("Dagum", positive, POSITIVES, 2.0),
    **_named("StudentT", positive, REALS, POSITIVES),
    **_named("BetaProportion HurdlePoisson ZeroInflatedPoisson", sigmoid, POSITIVES),
    **_named("HurdleGamma HurdleLogNormal", sigmoid, POSITIVES, 1.5),
    **_named("HurdleLogits ZeroInflatedLogits", _poissons, REALS),
    **_named("HurdleProbs ZeroInflatedProbs", _poissons, FRACTIONS),
    **_named("BinomialLogits", _real, COUNTS),
    **_named("BinomialProbs", sigmoid, COUNTS),
    **_named("NegativeBinomialLogits", COUNTS, _real),
    **_named("NegativeBinomialProbs", COUNTS, sigmoid),
    **_named("MultinomialLogits", _reals, 4),
    **_named("MultinomialProbs", _simplex, 4),
    **_named("DirichletMultinomial", _positives, 4),
    **_named("DiscreteUniform", lambda v: jnp.int32(v > 0), COUNTS),
    **_named("OrderedLogistic", _real, REALS),
    **_named("RelaxedBernoulliLogits", positive, REALS),
    **_named("LogUniform Uniform", sigmoid, POSITIVES + 1),
    **_named("DoublyTruncatedPowerLaw", _real, FRACTIONS, 4.0),
    **_named("LowerTruncatedPowerLaw", lambda v: -1 - positive(v), POSITIVES),
    **_named("LeftTruncatedDistribution RightTruncatedDistribution", _normals, REALS),
    **_named("TwoSidedTruncatedDistribution", _normals, _real, POSITIVES + 2),
    **_named("LeftTruncatedGamma RightTruncatedGamma", _gammas, POSITIVES),
    **_named("TwoSidedTruncatedGamma", _gammas, sigmoid, POSITIVES + 1),
    **_named("LeftCensoredDistribution RightCensoredDistribution", _normals, FLAGS),
    **_named("IntervalCensoredDistribution", _normals, FLAGS, np.zeros(3, bool)),
    **_named("TruncatedPolyaGamma", (3,)),
    **_named("FoldedDistribution", _normals),
    **_named("Independent", _normals, 1),
    **_named("ExpandedDistribution", d.Normal, (3,)),
    **_named("MaskedDistribution", _normals, lambda v: v > REALS),
    **_named("MixtureSameFamily", _choice, _normals),
    **_named("MultivariateNormal", _reals, CORRELATION),
    **_named("MultivariateStudentT", positive, REALS, TRIL),
    **_named("LowRankMultivariateNormal", _reals, TRIL, POSITIVES),
    **_named("MatrixNormal", lambda v: v * CORRELATION, TRIL, TRIL),
    **_named("CirculantNormal", _reals, np.array([2, 0.5, 0.5], "f")),
    **_named("CAR", _reals, 0.4, positive, ADJACENCY),
    **_named("GaussianCopula", _normals, CORRELATION),
    **_named("GaussianCopulaBeta", positive, POSITIVES, CORRELATION),
    **_named("GaussianRandomWalk", positive, 3),
    **_named("GaussianStateSpace", 3, lambda v: v * TRIL, CORRELATION),
    **_named("LKJ LKJCholesky", 3, positive),
    **_named("Wishart WishartCholesky", lambda v: 5 + positive(v), CORRELATION),
    **_named("InverseWishart InverseWishartCholesky", lambda v: 5 + positive(v), CORRELATION),
    **_named("SineBivariateVonMises", _real, REALS, POSITIVES, 2.0, 0.3),
    **_named("ZeroSumNormal", positive, (3,)),
    "EulerMaruyama": lambda v: d.EulerMaruyama(POSITIVES, lambda x, t: (v - x, 0.5), d.Normal(v)),
    "ImproperUniform": lambda _: d.ImproperUniform(d.constraints.less_than(POSITIVES), (3,), ()),
    "MixtureGeneral": lambda v: d.MixtureGeneral(_choice(v), [d.Normal(v), d.Cauchy(), d.Gumbel()]),
    "SineSkewed": lambda v: d.SineSkewed(d.VonMises(v, POSITIVES).to_event(1), FRACTIONS / 2),
    "TransformedDistribution": lambda v: d.TransformedDistribution(
        d.Normal(REALS), d.transforms.AffineTransform(v, 2.0)
    ),
}

# Values for the classes that cannot draw their own.
STAND_INS = {
    "ImproperUniform": REALS,
    "IntervalCensoredDistribution": np.stack([REALS, REALS + 1], -1),
}
