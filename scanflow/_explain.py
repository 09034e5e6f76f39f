"""A description of a model's loops and branches, and of how inference will run them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from html import escape
from typing import Any, NamedTuple

import jax
import numpy as np
from numpyro import handlers
from numpyro.infer import init_to_sample

from scanflow._compat.numpyro_internals import Message
from scanflow._control.report import Report, listening
from scanflow._marginal.accelerator import AsWritten
from scanflow._sites.publish import details_of, live
from scanflow._states import smooth
from scanflow._tracing.frame import isolated

_COLUMNS = ("site", "kind", "shape", "live")


class _Section(NamedTuple):
    title: str
    depth: int
    facts: list[str]
    rows: list[tuple[str, ...]]


@dataclass(frozen=True, repr=False)
class Explanation:
    """Plain text when printed, and a table in Jupyter."""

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
            lines = [
                row([title], "th", len(_COLUMNS)),
                *(row([x], "td", len(_COLUMNS)) for x in facts),
            ]
            lines += [row(_COLUMNS, "th"), *(row(cells, "td") for cells in rows)] if rows else []
            tables.append(f'<table style="margin-left: {2 * depth}em">{"".join(lines)}</table>')
        return "\n".join(tables) or f"<p>{self!r}</p>"


def explain(model: Callable, *args: Any, **kwargs: Any) -> Explanation:
    """Describe each loop and branch of `model(*args, **kwargs)`.

    It lists the sites with their shapes and live entries, the promotions of the carry, and the path
    that NUTS will take; and for a model from `accelerate`, each site's method or the reason
    for none. Live counts come from one seeded run, with latents from their priors.
    Print the result, or leave it as the last line of a notebook cell.
    """
    bound = partial(model, *args, **kwargs)
    with isolated(), AsWritten(only_watches=True) as watcher:
        started = handlers.substitute(handlers.seed(bound, 0), substitute_fn=init_to_sample)
        trace = handlers.trace(started).get_trace()
        latents = {n: s for n, s in trace.items() if s["type"] == "sample" and not s["is_observed"]}
        given = {n: s["value"] for n, s in latents.items() if not s["fn"].has_enumerate_support}

        def as_inference_runs_it(values: dict[str, Any]) -> None:
            if len(values) < len(latents):
                smooth(handlers.seed(bound, 0), values)
            else:
                handlers.trace(handlers.substitute(handlers.seed(bound, 0), values)).get_trace()

        refusal = []
        with listening() as reports:
            try:
                jax.eval_shape(as_inference_runs_it, given)
            except ValueError as error:
                refusal = [
                    _Section("The discrete latents cannot be summed out", 0, [str(error)], [])
                ]
    sections = [_section(report, trace) for report in _outermost_first(reports)]
    verdicts = [f"{name}: {verdict}" for name, verdict in watcher.verdicts.items()]
    if watcher.was_asked:
        sections.append(_Section("sf.accelerate", 0, verdicts or ["no latent is in a loop"], []))
    return Explanation(sections + refusal)


def _outermost_first(reports: list[Report]) -> list[Report]:
    """Each primitive's last report, since a body may be traced again, before those inside it."""
    waiting: list[tuple[int, Any, list[Report]]] = []
    for report in reports:  # a primitive reports when it ends, so after everything inside it
        inside = [part for depth, _, part in waiting if depth > report.depth]
        key = (report.title, report.sites)
        waiting = [entry for entry in waiting if entry[0] <= report.depth and entry[1] != key]
        waiting.append((report.depth, key, [report, *(x for part in inside for x in part)]))
    return [report for _, _, part in waiting for report in part]


def _section(report: Report, trace: dict[str, Message]) -> _Section:
    steps = "" if report.length is None else f", length {report.length}"
    facts = [f"path: {report.path}", *(f"promoted: {change}" for change in report.promotions)]
    rows = [_row(trace[name]) for name in report.sites if name in trace]
    return _Section(f"{report.title}{steps}", report.depth, facts, rows)


def _row(site: Message) -> tuple[str, ...]:
    kind = site["type"]
    if kind == "deterministic":
        kind = {"whiten": "whitened", "pack": "packed"}.get(details_of(site).method or "", kind)
    elif kind == "sample":
        kind = "observed" if site["is_observed"] else "latent"
    shapes = ", ".join(str(np.shape(leaf)) for leaf in jax.tree.leaves(site["value"]))
    mask = live(site)
    return site["name"], kind, shapes, f"{int(mask.sum())} of {mask.size}"
