"""`cond` and `switch`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from scanflow._ir.compiled import are_alike
from scanflow._ir.flat import as_array, flatten
from scanflow._predication.evaluate import Evaluation
from scanflow._primitives.errors import call_user, check_function, user_facing
from scanflow._primitives.outputs import Option, check_structures, describe_branching, merge_outputs
from scanflow._primitives.report import report
from scanflow._primitives.shared_arrays import BranchResult, Shared
from scanflow._sites.merge import merge_sites
from scanflow._sites.record import Site
from scanflow._sites.supports import Varying, depends_on_sum
from scanflow._trace import masks
from scanflow._trace.frame import Context, Exit, Frame, in_loop
from scanflow._trace.region import Closing, Outcome, Staged, conclude, stage_body
from scanflow._types import Mask

_NO_OPERAND: Any = object()


@user_facing
def cond(
    pred: ArrayLike,
    true_fun: Callable,
    false_fun: Callable,
    *operands: Any,
    operand: Any = _NO_OPERAND,
) -> Any:
    """`true_fun(*operands) if pred else false_fun(*operands)`, of static shape.

    The branches may hold different sites, exits, and outputs that broadcast to one type. A Python
    `bool` or `int` picks its branch at once. An array traces both, and one with axes chooses
    element by element. `operand=` passes a single operand, as in NumPyro's `cond`.

    >>> import jax.numpy as jnp, scanflow as sf
    >>> x = jnp.array([4.0, -1.0])
    >>> sf.cond(x > 0, jnp.sqrt, lambda x: 0, x).tolist()
    [2.0, 0.0]
    """
    if operand is not _NO_OPERAND:
        if operands:
            raise TypeError("sf.cond: pass operands by position or as `operand=`, but not both.")
        operands = (operand,)
    branches = {"true_fun": true_fun, "false_fun": false_fun}
    _check_branches("sf.cond", branches, operands)
    if isinstance(pred, int):
        return call_user(true_fun if pred else false_fun, *_own_copy(operands))
    pred = masks.as_predicate(pred, "the predicate of sf.cond")
    return _branch("sf.cond", branches, [pred, ~pred], operands)


@user_facing
def switch(index: ArrayLike, branches: Sequence[Callable], *operands: Any) -> Any:
    """`branches[index](*operands)`, with `index` clamped into range. Otherwise like `cond`.

    >>> import jax.numpy as jnp, scanflow as sf
    >>> sf.switch(jnp.array(7), [jnp.sin, jnp.negative], 2.0).item()
    -2.0
    """
    if not isinstance(branches, Sequence) or not branches:
        raise TypeError(
            f"sf.switch: `branches` must be a list of at least one function, but got {branches!r}."
        )
    labelled = {f"branch {i}": branch for i, branch in enumerate(branches)}
    _check_branches("sf.switch", labelled, operands)
    last = len(branches) - 1
    if isinstance(index, int):
        return call_user(branches[min(max(index, 0), last)], *_own_copy(operands))
    masks.as_predicate(index, "the index of sf.switch")
    index = jnp.clip(jnp.asarray(index).astype(int), 0, last)
    return _branch("sf.switch", labelled, [index == i for i in range(len(branches))], operands)


def _check_branches(primitive: str, branches: dict[str, Any], operands: tuple) -> None:
    for label, branch in branches.items():
        check_function(primitive, label, branch, len(operands), f"all {len(operands)} operands")


def _own_copy(operands: tuple) -> tuple:
    """Copy the containers, so that a branch that mutates one does not affect the others."""
    return jax.tree.map(lambda leaf: leaf, operands)


def _as_operand(leaf: object) -> object:
    is_array = isinstance(leaf, (np.ndarray, np.generic, float))
    return as_array(leaf, "an operand") if is_array else leaf


class _Branch(NamedTuple):
    """What tracing one branch gives: its result, its sites, and the exits that it may take."""

    branch: BranchResult
    sites: list[Site]
    exits: list[Exit]


def _branch(
    primitive: str, branches: dict[str, Callable], taken: list[Mask], operands: tuple
) -> Any:
    """Trace each branch under its mask in `taken`, run them, and publish the merged sites."""
    context = Context(primitive, "branch")
    operands = jax.tree.map(_as_operand, operands)
    taken = [context.decision(mask, "branch") for mask in taken]

    def trace_branch(frame: Frame) -> _Branch:
        output = flatten(call_user(branches[frame.label], *_own_copy(operands)), "output")
        closing = Closing(frame)
        return _Branch(
            BranchResult.of(frame, output, closing.condition()),
            closing.sites(),
            closing.exits(["break", "continue", "return"]),
        )

    staged = {
        label: stage_body(context, trace_branch, label, mask)
        for label, mask in zip(branches, taken, strict=True)
    }
    check_structures({label: body.result.branch.value for label, body in staged.items()}, primitive)
    used_placeholder = [body.used_placeholder for body in staged.values()]
    return conclude(
        context, lambda: _run_branches(context, branches, staged, taken), used_placeholder
    )


def _run_branches(
    context: Context,
    branches: dict[str, Callable],
    staged: dict[str, Staged[_Branch]],
    taken: list[Mask],
) -> Outcome:
    """Evaluate the traced branches, and merge their outputs, sites and exits."""
    primitive = context.primitive
    shared = Shared([body.result.branch for body in staged.values()])
    results = {
        label: body.program.run(
            {},
            body.result._replace(branch=shared.to_compute(body.result.branch)),
            in_loop=in_loop(),
        )
        for label, body in staged.items()
    }
    values = shared.values([result.branch for result in results.values()])
    options = list(map(Option, results, taken, values))
    output = merge_outputs(options, primitive)
    sites = {label: result.sites for label, result in results.items()}
    exits = [exit for result in results.values() for exit in result.exits]
    merged = merge_sites(sites, primitive, broadcast=context.mode.enum is not None)
    merged = [_as_if_unbranched(site, staged, taken) for site in merged]
    if masks.is_enumerated(taken[0]):
        for site in merged:
            varies = site.spec.is_latent and isinstance(site.support, Varying)
            if varies and not site.support.is_discrete:
                raise depends_on_sum(site.spec.name)
    context.log.applied.append(describe_branching(taken))
    report(context, branches.values(), merged)
    return Outcome(output, merged, exits)


def _as_if_unbranched(site: Site, staged: dict[str, Staged[_Branch]], taken: list[Mask]) -> Site:
    """Give `site` a live mask that does not depend on the predicate, if that is possible.

    It is possible if every branch has the site, and computes the same masks for it once taken.
    Otherwise a latent predicate would seem to decide which of the site's entries are live.
    """
    if not site.spec.is_sample:
        return site
    reaches = []
    for body, mask in zip(staged.values(), taken, strict=True):
        graph = body.program.graph
        sure = {var: np.ones(mask.shape, bool) for var, x in graph.constants.items() if x is mask}
        reaches += [
            partial(Evaluation.of, graph, sure, (own.live, own.gaps), in_loop=in_loop())
            for own in body.result.sites
            if own.spec.identity == site.spec.identity
        ]
    if len(reaches) != len(staged) or not are_alike(reaches):
        return site
    live, gaps = reaches[0]()
    return site._replace(live=live, gaps=gaps)
