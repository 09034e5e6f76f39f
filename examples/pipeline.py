"""A compiled pipeline that returns at the first stage that fails.

Each stage gives an error code and a payload. `sf.return_if` replaces a nest of three `lax.cond`s,
and the NaNs that a failed stage leaves behind reach neither the value nor its gradient.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify

import scanflow as sf

NOT_POSITIVE, CONSTANT, COLLINEAR = 1, 2, 3
MESSAGES = {
    NOT_POSITIVE: "a price is not positive",
    CONSTANT: "an asset never moves",
    COLLINEAR: "the assets move as one",
}


def log_returns(prices):
    return jnp.where((prices > 0).all(), 0, NOT_POSITIVE), jnp.diff(jnp.log(prices), axis=0)


def standardise(returns):
    spread = returns.std(0)
    return jnp.where((spread > 1e-6).all(), 0, CONSTANT), (returns - returns.mean(0)) / spread


def mutual_information(scores):
    determinant = jnp.linalg.det(scores.T @ scores / len(scores))
    return jnp.where(determinant > 1e-4, 0, COLLINEAR), -jnp.log(determinant) / 2


@jax.jit
@sf.early_return
def dependence(prices):
    """How much the assets' returns have in common, in nats."""
    code, returns = log_returns(prices)
    sf.return_if(code != 0, code=code)
    code, scores = standardise(returns)
    sf.return_if(code != 0, code=code)
    code, information = mutual_information(scores)
    sf.return_if(code != 0, code=code)
    return information


@jax.jit
@checkify.checkify
def checked_dependence(prices):
    result = dependence(prices)
    result.check(MESSAGES)
    return result.value


def price_tables():
    """Prices of two assets on five days: one sound table, then one that fails at each stage."""
    first = np.array([10.0, 11.0, 10.5, 12.0, 12.5])
    seconds = [[20.0, 21.0, 21.5, 23.0, 22.0], [20.0, 21.0, 0.0, 23.0, 22.0], [20.0] * 5, 2 * first]
    return np.array([np.column_stack([first, second]) for second in seconds])


def main():
    tables = price_tables()
    for prices in tables:
        result = dependence(prices)
        gradient = jax.grad(lambda prices: dependence(prices).value)(prices)
        error, _ = checked_dependence(prices)
        print(
            f"code {result.code}  value {result.value:.4f}  "
            f"gradient norm {jnp.linalg.norm(gradient):.4f}  {error.get() or 'ok'}"
        )
    print("codes under vmap:", jax.vmap(dependence)(tables).code)


if __name__ == "__main__":
    main()
