"""A description of a model's loops and branches, and of how inference will run them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from html import escape
from typing import Any, NamedTuple

import jax
import numpy as np
from numpyro import handlers
from numpyro.infer import init_to_sample

from scanflow._compat import numpyro_internals
from scanflow._compat.numpyro_internals import Message
from scanflow._goal import Goal
from scanflow._primitives.report import Report
from scanflow._sites.publish import live, record_of
from scanflow._trace.frame import stating

_COLUMNS = ("site", "kind", "shape", "live")


class _Section(NamedTuple):
    """The part of an explanation about one primitive: lines of text, then a table of sites."""

    title: str
    depth: int
    facts: list[str]
    rows: list[tuple[str, ...]]


@dataclass(frozen=True, repr=False)
class Explanation:
    """The result of `explain`. It prints as plain text, and shows as a table in Jupyter."""

    sections: list[_Section]

    def __repr__(self) -> str:
        blocks = []
        for title, depth, facts, rows in self.sections:
            table = [_COLUMNS, *rows] if rows else []
            widths = [max(map(len, column)) for column in zip(*table, strict=True)]
            lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
            lines = [title, *(f"  {line}" for line in facts + lines)]
            blocks.append("\n".join("    " * depth + line for line in lines))
        return "\n\n".join(blocks) or "The model has no scanflow loops or branches."

    def _repr_html_(self) -> str:
        def row(cells: Sequence[str], tag: str, span: int = 1) -> str:
            start = f'<{tag} colspan="{span}" style="text-align: left">'
            return f"<tr>{''.join(f'{start}{escape(cell)}</{tag}>' for cell in cells)}</tr>"

        tables = []
        for title, depth, facts, rows in self.sections:
            lines = [row([title], "th", len(_COLUMNS))]
            lines += [row([fact], "td", len(_COLUMNS)) for fact in facts]
            lines += [row(_COLUMNS, "th"), *(row(cells, "td") for cells in rows)] if rows else []
            tables.append(f'<table style="margin-left: {2 * depth}em">{"".join(lines)}</table>')
        return "\n".join(tables) or f"<p>{self!r}</p>"


def explain(model: Callable, *args: Any, **kwargs: Any) -> Explanation:
    """Describe each loop and branch of `model(*args, **kwargs)`.

    It lists the sites with their shapes and live entries, the promotions of the carry, the path
    that NUTS will take, and why each faster one does not apply. For a model from `accelerate` it
    gives each site's method, or the reason for none.

    Live counts come from one seeded run, with latents from their priors.
    Print the result, or leave it as the last line of a notebook cell.
    """
    bound = handlers.seed(partial(model, *args, **kwargs), 0)
    with stating(Goal()) as first:
        trace = handlers.trace(handlers.substitute(bound, substitute_fn=init_to_sample)).get_trace()
    latents = {n: x for n, x in trace.items() if x["type"] == "sample" and not x["is_observed"]}
    given = {n: x["value"] for n, x in latents.items() if not x["fn"].has_enumerate_support}
    samples = (site for site in trace.values() if site["type"] == "sample")
    plate_rank = max([0, *(live(x).ndim - len(record_of(x).spec.axes) for x in samples)])

    def reports(values: dict[str, Any]) -> list[Report]:
        """The reports of a compiled run, in which latents without a value are summed out."""

        def run(values: dict[str, Any]) -> None:
            substituted = handlers.substitute(handlers.seed(bound.fn, 0), values)
            with stating(Goal(wants_total=True)) as stated:
                if len(values) < len(latents):
                    numpyro_internals.enumerated_trace(substituted, plate_rank)
                else:
                    handlers.trace(substituted).get_trace()
            found.extend(stated.reports)

        found: list[Report] = []
        jax.eval_shape(run, values)
        return found

    try:
        found, last = reports(given), []
    except (TypeError, ValueError) as error:
        found = reports({name: site["value"] for name, site in latents.items()})
        last = [_Section("The discrete latents cannot be summed out", 0, [str(error)], [])]
    if first.verdicts is not None:
        verdicts = [f"{name}: {verdict}" for name, verdict in first.verdicts.items()]
        facts = verdicts or ["no latent is a series or a member's effect"]
        last.insert(0, _Section("sf.accelerate", 0, facts, []))
    sections = [_section(x, trace, first.verdicts or {}) for x in _outermost_first(found)]
    return Explanation(sections + last)


def _outermost_first(reports: list[Report]) -> list[Report]:
    """Order the reports so that each primitive comes before those inside it.

    A body may be traced more than once, so only the last report of each primitive is kept.
    """
    waiting: list[tuple[int, Any, list[Report]]] = []
    for report in reports:  # a primitive reports when it ends, so after everything inside it
        inside = [part for depth, _, part in waiting if depth > report.depth]
        key = (report.title, report.sites)
        waiting = [entry for entry in waiting if entry[0] <= report.depth and entry[1] != key]
        waiting.append((report.depth, key, [report, *(x for part in inside for x in part)]))
    return [report for _, _, part in waiting for report in part]


def _section(report: Report, trace: dict[str, Message], verdicts: Mapping[str, str]) -> _Section:
    steps = "" if report.length is None else f", length {report.length}"
    facts = [*report.log.lines(), *(f"promoted: {change}" for change in report.promotions)]
    rows = [_row(trace[name], verdicts) for name in report.sites if name in trace]
    return _Section(f"{report.title}{steps}", report.depth, facts, rows)


def _row(site: Message, verdicts: Mapping[str, str]) -> tuple[str, ...]:
    kind = site["type"]
    if kind == "deterministic" and (spec := record_of(site).spec).method:
        kind = "whitened" if verdicts.get(spec.label, "").startswith("whiten") else "packed"
    elif kind == "sample":
        kind = "observed" if site["is_observed"] else "latent"
    shapes = ", ".join(str(np.shape(leaf)) for leaf in jax.tree.leaves(site["value"]))
    mask = live(site)
    return site["name"], kind, shapes, f"{int(mask.sum())} of {mask.size}"
