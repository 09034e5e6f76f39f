"""What scanflow may assume of each JAX primitive.

A trait is a permission. A primitive that is not listed has none: it runs one live step at a time,
mixes all its elements, and is not linear. Some parameters and operand types take permissions away.
`tests/core/test_primitive_tables.py` holds every entry against JAX itself.
"""

from enum import Flag, auto

from scanflow._compat.jax_internals import Equation, dtypes_in, primitive_name


class Trait(Flag):
    """A property of a primitive. Its *data* are the operands that are not indices or predicates."""

    NONE = 0
    # It ends quickly and has no side effect on any input, so it may run on a dead step's values.
    RUNS_DEAD = auto()
    # XLA fuses it with its neighbours, so that computing it twice costs little.
    FUSES = auto()
    # Its derivative multiplies by no operand, so a NaN operand cannot reach a cotangent.
    STEADY = auto()
    # Each element of its result comes from the same element of its broadcast operands.
    ELEMENTWISE = auto()
    # Each element of its result is a copy of one of its data.
    MOVES = auto()
    # LINEAR: in all its data together. BILINEAR: in one operand with the other held fixed, though
    # `div` is linear only in its numerator.
    LINEAR = auto()
    BILINEAR = auto()
    # REDUCES: it combines elements along its parameter `axes`, and removes those axes.
    # SWEEPS: it combines elements along `axis` or `dimension`, and keeps the shape.
    REDUCES = auto()
    SWEEPS = auto()
    # An infinite operand can leave its result and its derivative finite.
    EXTREME = auto()
    # It acts on the last two axes of its first operand, and the others are a batch.
    MATRIX = auto()
    # It returns its first operand. The others affect only derivatives and dead values.
    PASSES_ON = auto()
    # It only says whether any element is live, which changes no live value.
    BOOKKEEPING = auto()
    # It does no work of its own, but runs the jaxprs among its parameters.
    CALLS = auto()


_CHEAP = Trait.RUNS_DEAD | Trait.FUSES
_STEADY = _CHEAP | Trait.STEADY
_GROUPS = {
    _STEADY | Trait.MOVES | Trait.LINEAR: (
        "slice squeeze reshape broadcast_in_dim transpose concatenate rev pad split stack unstack "
        "tile copy dynamic_slice dynamic_update_slice scatter"
    ),
    _STEADY | Trait.LINEAR: "gather scatter-add scatter-sub",
    _STEADY | Trait.ELEMENTWISE | Trait.LINEAR: (
        "add add_any sub neg select_n convert_element_type device_put sharding_constraint reshard "
        "name stage"
    ),
    _STEADY | Trait.ELEMENTWISE: (
        "and or xor not eq ne lt le gt ge eq_to lt_to le_to is_finite stop_gradient sign floor "
        "ceil round shift_left shift_right_logical shift_right_arithmetic population_count clz "
        "max min abs clamp nextafter reduce_precision real imag complex conj scanflow_mark"
    ),
    _CHEAP | Trait.ELEMENTWISE | Trait.BILINEAR: "mul div",
    _CHEAP | Trait.ELEMENTWISE: (
        "rem pow integer_pow square one_minus_square sqrt rsqrt cbrt exp exp2 expm1 exp2m1 log "
        "log2 log1p log2p1 logistic sin cos tan asin acos atan atan2 sinpi cospi tanpi asinpi "
        "acospi atanpi atan2pi sinh cosh tanh asinh acosh atanh erf erfc erf_inv lgamma digamma "
        "polygamma zeta igamma igammac igamma_grad_a regularized_incomplete_beta bessel_i0e "
        "bessel_i1e fma fmuladd mulhi Ldexp Frexp"
    ),
    _STEADY | Trait.REDUCES | Trait.LINEAR: "reduce_sum",
    _STEADY | Trait.REDUCES: "reduce_or reduce_and reduce_xor argmax argmin",
    _CHEAP | Trait.REDUCES: "reduce_prod",
    _CHEAP | Trait.REDUCES | Trait.EXTREME: "reduce_max reduce_min",
    _STEADY | Trait.SWEEPS | Trait.LINEAR: "cumsum",
    _CHEAP | Trait.SWEEPS: "cumprod",
    _CHEAP | Trait.SWEEPS | Trait.EXTREME: "cummax cummin cumlogsumexp",
    Trait.RUNS_DEAD | Trait.STEADY | Trait.SWEEPS: "sort",
    _STEADY: (
        "iota empty platform_index bitcast_convert_type optimization_barrier top_k "
        "lu_pivots_to_permutation reduce_window_sum random_bits random_clone random_fold_in "
        "random_seed random_split random_wrap random_unwrap raw_bits threefry2x32 "
        "iota_2x32_shape scanflow_input scanflow_probe"
    ),
    _CHEAP: (
        "random_gamma random_gamma_grad random_poisson polynomial reduce_window_max "
        "reduce_window_min scatter-max scatter-min scatter-mul"
    ),
    Trait.RUNS_DEAD | Trait.BILINEAR: "dot_general conv_general_dilated",
    Trait.RUNS_DEAD | Trait.STEADY: "fft",
    Trait.RUNS_DEAD: "custom_linear_solve tridiagonal_solve scanflow_solve",
    Trait.RUNS_DEAD | Trait.MATRIX: (
        "triangular_solve cholesky lu qr geqrf householder_product eigh hessenberg tridiagonal"
    ),
    # LAPACK iterates, and need not end on an infinity.
    Trait.MATRIX: "svd eig schur",
    Trait.RUNS_DEAD | Trait.CALLS: "scan cond custom_vjp_call",
    _CHEAP | Trait.CALLS: "jit closed_call remat2 custom_jvp_call SearchSorted Nonzero",
    # Dead values could keep it from ending.
    Trait.CALLS: "while",
    _CHEAP | Trait.STEADY | Trait.PASSES_ON: "scanflow_guard gate reuse",
    _STEADY | Trait.BOOKKEEPING: "any_lane any_live",
}
_TRAITS = {name: traits for traits, names in _GROUPS.items() for name in names.split()}

# The operands that say where data go, or which data to take. All others are data.
_INDEX_OPERANDS = {
    "select_n": slice(0, 1),
    "dynamic_slice": slice(1, None),
    "dynamic_update_slice": slice(2, None),
} | dict.fromkeys(["gather", "scatter", "scatter-add", "scatter-sub"], slice(1, 2))


def traits_of(eqn: Equation) -> Trait:
    """The traits of an equation's primitive, less any that its parameters or dtypes rule out."""
    name = primitive_name(eqn)
    traits = _TRAITS.get(name, Trait.NONE)
    if name == "scatter" and eqn.params["update_jaxpr"] is not None:  # x.at[i].apply(f)
        return _CHEAP
    if name == "mul" and eqn.params.get("out_dtype") is not None:
        return _CHEAP | Trait.ELEMENTWISE
    if name in ("abs", "sign") and dtypes_in(eqn)[0].kind == "c":
        return traits & ~Trait.STEADY
    if name.startswith("random_") and any("rbg" in str(dtype) for dtype in dtypes_in(eqn)):
        return Trait.NONE  # under `vmap`, these keys give other bits
    return traits


def is_arithmetic(primitive: str) -> bool:
    """Whether a primitive only moves, masks, adds or multiplies, at about the cost of a load."""
    return _STEADY in _TRAITS.get(primitive, Trait.NONE) or primitive == "mul"


def index_positions(primitive: str) -> slice:
    """The positions of the operands that are indices or predicates, rather than data."""
    return _INDEX_OPERANDS.get(primitive, slice(0))
