"""Calls that reach every JAX primitive in scanflow's tables, with each parameter off its default.

A call takes two float arrays `x` and `y`, with values between 0 and 1, and an integer array `i`.
All have the shape `SHAPE`, whose sizes differ so that no axis can pass for another.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import primitives
from jax.extend.random import threefry2x32_p
from jax.lax import linalg

SHAPE = 2, 3, 4
OUTSIDE = np.array([0, 2, 2, 7])  # one index is repeated, and one is out of bounds
MODES = "clip", "fill", "promise_in_bounds"

_UNARY = (
    "neg is_finite stop_gradient sign floor ceil round abs square one_minus_square sqrt rsqrt cbrt "
    "exp exp2 expm1 exp2m1 log log2 log1p log2p1 logistic sin cos tan asin acos atan sinpi cospi "
    "tanpi asinpi acospi atanpi sinh cosh tanh asinh atanh erf erfc erf_inv lgamma digamma "
    "bessel_i0e bessel_i1e stage"
)
_BINARY = (
    "add sub mul div rem pow atan2 atan2pi max min eq ne lt le gt ge nextafter igamma igammac "
    "igamma_grad_a complex"
)
_ON_INTEGERS = (
    "add sub mul div max min bitwise_and bitwise_or bitwise_xor shift_left shift_right_logical "
    "shift_right_arithmetic mulhi"
)
_TERNARY = "clamp betainc fma fmuladd"


def _present(names):
    return [(name, getattr(lax, name)) for name in names.split() if hasattr(lax, name)]


def _elementwise():
    for name, f in _present(_UNARY):
        yield name, lambda x, y, i, f=f: f(x)
    for name, f in _present(_BINARY):
        yield name, lambda x, y, i, f=f: f(x, y[:, :1])
    for name, f in _present(_ON_INTEGERS):
        yield f"{name} of integers", lambda x, y, i, f=f: f(i, i[::-1, :1] + 1)
    for name, f in _present(_TERNARY):
        yield name, lambda x, y, i, f=f: f(x, y, x * y)
    for name, f in _present("abs sign neg real imag conj exp"):
        yield f"{name} of complex", lambda x, y, i, f=f: f(lax.complex(x, y))
    for name, f in _present("bitwise_not population_count clz"):
        yield name, lambda x, y, i, f=f: f(i)
    for p in primitives.eq_to_p, primitives.lt_to_p, primitives.le_to_p:
        yield p.name, lambda x, y, i, p=p: p.bind(x, y)
    if jax.__version_info__ >= (0, 12):
        yield "unstable top_k", lambda x, y, i: lax.top_k(x, 2, is_stable=False)
        yield "two streams", lambda x, y, i: random.bits(_key(i)[0], (3,), num_streams=2)
        yield "polynomial", lambda x, y, i: lax.polynomial(x, [y, y, 1.0])


def _along_axes():
    for name, f in _present("reduce_sum reduce_prod reduce_max reduce_min"):
        yield name, lambda x, y, i, f=f: (f(x, (1,)), f(x, (2, 0)))
    for name, f in _present("reduce_or reduce_and reduce_xor"):
        yield name, lambda x, y, i, f=f: (f(i, (1,)), f(i > 2, (0, 2)))
    for name, f in _present("argmax argmin"):
        yield name, lambda x, y, i, f=f: (f(x, 1, "int32"), f(x, 0, "uint8"))
    for name, f in _present("cumsum cumprod cummax cummin cumlogsumexp"):
        yield name, lambda x, y, i, f=f: (f(x, 0), f(x, 1, reverse=True))
    for f, start in (lax.add, 0.0), (lax.max, -np.inf), (lax.min, np.inf):
        window = partial(lax.reduce_window, init_value=start, computation=f)
        off_default = {
            "window_dimensions": (1, 2, 2),
            "window_strides": (1, 1, 2),
            "padding": ((0, 0), (1, 0), (0, 1)),
            "base_dilation": (1, 2, 1),
            "window_dilation": (1, 1, 2),
        }
        plain = {"window_dimensions": (2, 1, 1), "window_strides": (1, 1, 1), "padding": "VALID"}
        yield (
            f"window of {f.__name__}",
            lambda x, y, i, f=window, a=plain, b=off_default: (f(x, **a), f(x, **b)),
        )


def _indexing():
    promises = {"indices_are_sorted": True, "unique_indices": True, "mode": MODES[2]}
    for method in "set", "add", "subtract", "multiply", "max", "min":

        def write(x, index, updates, method=method, **options):
            return getattr(x.at[index], method)(updates, **options)

        def known(x, y, i, write=write, method=method):
            index = np.array([3, 0, 1, 7] if method in ("set", "multiply") else OUTSIDE)
            modes = MODES[:2] if method != "set" else MODES[1:2]  # no winner among repeats
            return [write(x, (..., index), y, mode=mode) for mode in modes]

        def promised(x, y, i, write=write):
            return write(x, np.s_[:, np.array([0, 2])], y[:, :2], **promises)

        def traced(x, y, i, write=write):
            return jax.vmap(write)(x, i[:, 0, 0], y[:, 0]), write(x, (OUTSIDE[:1], i[0, 0, :1]), 1)

        for call in known, promised, traced:
            yield f"{method} at {call.__name__} indices", call
    yield "set, clipped", lambda x, y, i: x.at[:, np.array([0, 9])].set(y[:, :2], mode="clip")
    yield "apply", lambda x, y, i: x.at[:, np.array([0, 2])].apply(jnp.exp)
    for mode in MODES[:2]:
        yield f"get, {mode}", lambda x, y, i, m=mode: x.at[..., OUTSIDE].get(mode=m, fill_value=3)
    yield "get, promised", lambda x, y, i: x.at[:, np.array([0, 2])].get(**promises)
    yield "get, traced", lambda x, y, i: x[np.arange(2), i[:, 0, 0] % 3]
    yield "get, batched", lambda x, y, i: jnp.take_along_axis(x, i % 3, 1, mode="clip")


def _square(x):
    return x[..., :3] + 3 * jnp.eye(3)


def _definite(x):
    return _square(x) + _square(x).mT


def _key(i, impl="threefry2x32"):
    return jax.vmap(partial(random.key, impl=impl))(i[0, 0])


def _convolutions(x, y, i):
    numbers = lax.conv_dimension_numbers(SHAPE, (2, 1, 3), ("NHC", "HIO", "HNC"))
    kernel = y[:, :2]
    return (
        lax.conv(x, y[..., :2], (1,), "VALID"),
        lax.conv_general_dilated(x, kernel, (2,), [(2, 1)], (2,), (2,), numbers, 2),
        lax.conv_general_dilated(x, y[..., :2], (1,), "SAME", batch_group_count=2),
    )


def _triangular_solves(x, y, i):
    flipped = dict.fromkeys(["lower", "transpose_a", "unit_diagonal"], True)
    return (
        linalg.triangular_solve(_square(x), y, left_side=True),
        linalg.triangular_solve(_square(x), y.mT, **flipped),
        linalg.triangular_solve(_square(x) + 1j, y + 0j, left_side=True, conjugate_a=True),
    )


@jax.custom_vjp
def _clipped(x):
    return x


_clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))
_SWAPPED = {"shape": (5, 4, 3, 2), "broadcast_dimensions": (1, 2, 3)}

_OTHERS = {
    "acosh": lambda x, y, i: lax.acosh(x + 1),
    "zeta": lambda x, y, i: lax.zeta(x + 2, y),
    "polygamma": lambda x, y, i: lax.polygamma(jnp.ones(SHAPE), y),
    "integer_pow": lambda x, y, i: [lax.integer_pow(x, n) for n in (-2, 0, 1, 3)],
    "round to even": lambda x, y, i: lax.round(i / 2, lax.RoundingMethod.TO_NEAREST_EVEN),
    "widening mul": lambda x, y, i: lax.mul(*[(40 * i).astype("int8")] * 2, out_dtype="int32"),
    "add_any": lambda x, y, i: jax.vjp(lambda x: (x, x), x)[1]((x, y)),
    "ldexp": lambda x, y, i: (jnp.ldexp(x, i), jnp.frexp(x)),
    "searchsorted": lambda x, y, i: jnp.searchsorted(np.arange(4) / 4, x, "right"),
    "nonzero": lambda x, y, i: jnp.nonzero(i[0, 0], size=3),
    "reduce_precision": lambda x, y, i: [lax.reduce_precision(x, *n) for n in [(5, 3), (8, 9)]],
    "convert": lambda x, y, i: [
        *(lax.convert_element_type(z, kind) for z in (9 * x, i) for kind in ("int8", "float16")),
        (i > 2).astype(float),
        i.astype(bool),
        jnp.where(x > y, 1, 2) * 0.5,  # which is weakly typed
    ],
    "bitcast": lambda x, y, i: [lax.bitcast_convert_type(x, kind) for kind in ("int32", "int8")],
    "select_n": lambda x, y, i: (lax.select_n(i % 3, x, y, -x), lax.select(i[0, 0, 0] > 2, x, y)),
    "device_put": lambda x, y, i: jax.device_put((x, y[0])),
    "copy": lambda x, y, i: jnp.copy(x),
    "name": lambda x, y, i: (checkpoint_name(x, "a"), checkpoint_name(x, "b")),
    "barrier": lambda x, y, i: lax.optimization_barrier((x, y[0])),
    "slice": lambda x, y, i: (x[1:, :2], lax.slice(x, (0, 0, 1), SHAPE, (1, 2, 2))),
    "squeeze": lambda x, y, i: (x[:1].squeeze(0), x[:, :1, :1].squeeze((1, 2))),
    "reshape": lambda x, y, i: [
        x.reshape(2, 12),
        x.reshape(4, 3, 2, order="F"),
        lax.reshape(x, SHAPE, (2, 1, 0)),
    ],
    "broadcast": lambda x, y, i: (lax.broadcast_in_dim(x.T, **_SWAPPED), x[:, :1, None] + y[0]),
    "transpose": lambda x, y, i: (x.transpose(1, 2, 0), x.mT),
    "concatenate": lambda x, y, i: [lax.concatenate([x, y], axis) for axis in (0, 2)],
    "stack": lambda x, y, i: [jnp.stack([x, y], axis) for axis in (0, 2)],
    "unstack": lambda x, y, i: [jnp.unstack(x, axis=axis) for axis in (0, 1)],
    "split": lambda x, y, i: (lax.split(x, (1, 1), 0), lax.split(x, (1, 3), 2)),
    "tile": lambda x, y, i: (lax.tile(x, (1, 2, 1)), lax.tile(x, (2, 1, 2))),
    "rev": lambda x, y, i: (lax.rev(x, (1,)), lax.rev(x, (2, 0))),
    "pad": lambda x, y, i: [
        lax.pad(x, y[0, 0, 0], [(0, 0, 0), last, (0, 0, 0)]) for last in [(1, -1, 0), (0, 1, 2)]
    ],
    "dynamic_slice": lambda x, y, i: [
        lax.dynamic_slice(x, (0, i[0, 0, 0], 9), (2, 2, 1)),
        lax.dynamic_slice(x, (1, 5, 1), (1, 3, 2)),
    ],
    "dynamic_update_slice": lambda x, y, i: [
        lax.dynamic_update_slice(x, y[:, :2, :1], start)
        for start in [(1, i[0, 0, 0], 9), (0, 1, 1)]
    ],
    "iota": lambda x, y, i: (lax.broadcasted_iota(int, SHAPE, 1) + i, lax.iota(float, 4) + x),
    "empty": lambda x, y, i: [lax.empty((0,), "int32"), lax.empty((2, 0), "float32")],
    "platform": lambda x, y, i: [
        lax.platform_dependent(x, default=jnp.sin, **{name: jnp.cos}) for name in ("cpu", "cuda")
    ],
    "sort": lambda x, y, i: [
        lax.sort(x, is_stable=False),
        lax.sort((i, x, y), dimension=1, num_keys=2),
    ],
    "top_k": lambda x, y, i: (lax.top_k(x, 2), lax.top_k(x, 1, axis=1)),
    "dot_general": lambda x, y, i: [
        lax.dot_general(x, y, numbers)
        for numbers in [(((2,), (2,)), ((), ())), (((0,), (0,)), ((2,), (2,)))]
    ],
    "widening products": lambda x, y, i: [
        f(*[(40 * i).astype("int8")] * 2, preferred_element_type="int32")
        for f in (jnp.inner, partial(lax.conv, window_strides=(1,), padding="SAME"))
    ],
    "convolutions": _convolutions,
    "fft": lambda x, y, i: (jnp.fft.rfft(x), jnp.fft.ifft2(x)),
    "triangular_solve": _triangular_solves,
    "solve": lambda x, y, i: jnp.linalg.solve(_square(x), y),
    "tridiagonal_solve": lambda x, y, i: [
        linalg.tridiagonal_solve(*jnp.unstack(x[..., :3] + np.array([0, 3, 0]), axis=2), y, **b)
        for b in ({}, {"perturb_singular": True})
    ],
    "cholesky": lambda x, y, i: linalg.cholesky(_definite(x)),
    "lu": lambda x, y, i: linalg.lu(x),
    "pivots": lambda x, y, i: [linalg.lu_pivots_to_permutation(i % 4, n) for n in (4, 5)],
    "qr": lambda x, y, i: (linalg.qr(x.mT), linalg.qr(x.mT, full_matrices=False, pivoting=True)),
    "geqrf": lambda x, y, i: jnp.linalg.qr(x, mode="raw"),
    "householder": lambda x, y, i: linalg.householder_product(x.mT, y[:, 0, :2]),
    "eigh": lambda x, y, i: [
        linalg.eigh(_definite(x), lower=flag, sort_eigenvalues=flag) for flag in (True, False)
    ],
    "hessenberg": lambda x, y, i: linalg.hessenberg(_square(x)),
    "tridiagonal": lambda x, y, i: [
        linalg.tridiagonal(_definite(x), lower=b) for b in (True, False)
    ],
    "svd": lambda x, y, i: (linalg.svd(x), linalg.svd(x, full_matrices=False, compute_uv=False)),
    "eig": lambda x, y, i: [
        linalg.eig(_square(x), compute_left_eigenvectors=b, compute_right_eigenvectors=not b)
        for b in (True, False)
    ],
    "schur": lambda x, y, i: [
        linalg.schur(_square(x), compute_schur_vectors=b) for b in (True, False)
    ],
    "keys": lambda x, y, i: [
        random.key_data(jax.vmap(f)(_key(i, impl)))
        for f in (random.split, partial(random.split, num=3), partial(random.fold_in, data=1))
        for impl in ("threefry2x32", "rbg")
    ],
    "wrapped keys": lambda x, y, i: [
        random.key_data(random.clone(random.wrap_key_data(i[..., :n].astype("uint32"), impl=impl)))
        for n, impl in [(2, "threefry2x32"), (4, "rbg")]
    ],
    "bits": lambda x, y, i: [
        random.bits(_key(i, impl)[0], shape, kind)
        for impl, shape, kind in [("threefry2x32", (3,), "uint32"), ("rbg", (2, 2), "uint8")]
    ],
    "threefry": lambda x, y, i: threefry2x32_p.bind(*[i.astype("uint32")] * 4),
    "gamma": lambda x, y, i: [f(_key(i)[0], x) for f in (random.gamma, random.loggamma)],
    "poisson": lambda x, y, i: [random.poisson(_key(i)[0], 20 * x, dtype=n) for n in ("i2", "i4")],
    "scan": lambda x, y, i: [
        lax.scan(lambda c, row: (c * y[0] + row, c), y[1], x, reverse=b) for b in (True, False)
    ],
    "while": lambda x, y, i: jax.vmap(lambda n, x: lax.fori_loop(0, n, lambda _, x: x / 2, x))(
        i[:, 0, 0], x
    ),
    "cond": lambda x, y, i: lax.switch(i[0, 0, 0], [jnp.sin, jnp.flip, jnp.negative], x),
    "remat": lambda x, y, i: jax.checkpoint(lambda x: x.cumsum(1) * y)(x),
    "jit within a call": lambda x, y, i: jax.checkpoint(jax.jit(jnp.cumsum))(x),
    "custom_jvp": lambda x, y, i: jax.nn.relu(x - y),
    "custom_vjp": lambda x, y, i: _clipped(x),
}

CALLS = dict([*_elementwise(), *_along_axes(), *_indexing(), *_OTHERS.items()])
