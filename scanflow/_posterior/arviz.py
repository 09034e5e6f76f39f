"""Naming every axis, and laying the results out for ArviZ."""

import importlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from scanflow._data import as_labels
from scanflow._primitives.scan import IS_CONSTANT
from scanflow._trace.model_info import ModelInfo, SiteInfo
from scanflow._types import Shape

if TYPE_CHECKING:
    from xarray import Dataset

STATISTICS = {
    "adapt_state.step_size": "step_size",
    "num_steps": "n_steps",
    "accept_prob": "acceptance_rate",
}
_Sites = Mapping[str, np.ma.MaskedArray]


def load() -> Callable[[dict[str, "Dataset"]], object]:
    """Import ArviZ, and return a function that builds its container from a dict of groups.

    The container is an `InferenceData` before ArviZ 1.0, and an `xarray.DataTree` from then on.
    """
    try:
        arviz = importlib.import_module("arviz")
    except ImportError as error:
        raise ImportError("Posterior.to_arviz needs ArviZ. Run `pip install arviz`.") from error

    def build(groups: dict[str, "Dataset"]) -> object:
        groups = {name: _without_slashes(x) for name, x in groups.items()}
        if arviz.__version__.startswith("0."):
            return arviz.InferenceData(**groups)
        return importlib.import_module("xarray").DataTree.from_dict(groups)

    return build


def _without_slashes(dataset: "Dataset") -> "Dataset":
    """Replace the slashes from `handlers.scope` in names, which netCDF reads as paths."""
    return dataset.rename({x: str(x).replace("/", ".") for x in dataset.variables if "/" in str(x)})


def _dataset(variables: Mapping[str, tuple], coords: Mapping[str, object]) -> "Dataset":
    dataset = importlib.import_module("xarray").Dataset(
        variables, attrs={"inference_library": "numpyro"}
    )
    labels = {name: coords.get(name, np.arange(size)) for name, size in dataset.sizes.items()}
    return dataset.assign_coords(labels)


def statistics(fields: Mapping[str, object]) -> "Dataset":
    """The `sample_stats` group: the sampler's scalar fields, under ArviZ's names for them."""
    arrays = {
        STATISTICS.get(k, k): np.asarray(x) for k, x in fields.items() if getattr(x, "ndim", 0) == 2
    }
    if "potential_energy" in arrays:
        arrays["lp"] = -arrays.pop("potential_energy")
    return _dataset({name: (("chain", "draw"), x) for name, x in arrays.items()}, {})


def unlabelled(draws: Mapping[str, np.ndarray], chains: int) -> "Dataset":
    """A group of plain draws, whose axes are only numbered."""
    variables = {}
    for name, values in draws.items():
        axes = (f"{name}_dim_{i}" for i in range(values.ndim - 1))
        variables[name] = ("chain", "draw", *axes), _by_chain(values, chains)
    return _dataset(variables, {})


def _with_nan(values: np.ma.MaskedArray) -> np.ndarray:
    """Convert to a plain array with NaN at masked entries. Floats must already hold it there."""
    if not np.ma.is_masked(values):
        # ArviZ cannot take quantiles of booleans.
        return values.data.astype("int8") if values.dtype == bool else values.data
    if values.dtype.kind in "fc":
        return values.data
    fits = -(2**24) <= values.data.min() and values.data.max() <= 2**24
    data = values.data.astype("float32" if fits else "float64")
    data[values.mask] = np.nan
    return data


def _by_chain(values: np.ndarray, chains: int) -> np.ndarray:
    """Split the leading axis of draws into (MCMC chain, draw)."""
    return values.reshape(chains, len(values) // chains, *values.shape[1:])


class Axes:
    """Names the axes of every site whose value is one array, and builds datasets with them.

    An axis is named after its loop or plate, unless `dims` names it. If that name is taken by a
    site or by an axis of another length, it gets a suffix, as in `time_2`.
    """

    def __init__(
        self,
        info: ModelInfo,
        coords: Mapping[str, Sequence],
        dims: Mapping[str, Sequence[str]],
    ) -> None:
        sites = info.of_kind("latent", "observed", "factor", "deterministic")
        wanted = {
            name: (x.shape, _wanted_names(x, x.shape))
            for name, x in sites.items()
            if x.shape is not None and not x.infer.get(IS_CONSTANT)
        }
        _name_status_axes(wanted)
        for name, own in dims.items():
            if name not in wanted or len(own) > len(wanted[name][0]):
                found = (
                    f"has shape {wanted[name][0]}" if name in wanted else "is no site of the model"
                )
                raise ValueError(
                    f"`dims` gives {list(own)} for '{name}', which {found}. Correct it."
                )
            # A short list names the trailing axes, since loops and plates name the leading ones.
            wanted[name][1][len(wanted[name][0]) - len(own) :] = own

        self.sizes: dict[str, int] = {}
        self.names: dict[str, list[str]] = {}
        self._wanted = {name: names for name, (_, names) in wanted.items()}
        for name, (shape, names) in wanted.items():
            own = self.names[name] = []
            for axis, (size, stem) in enumerate(zip(shape, names, strict=True)):
                stem = stem or f"{name}_dim_{axis}"
                candidates = itertools.chain([stem], (f"{stem}_{i}" for i in itertools.count(2)))
                taken = {*own, *wanted, "chain", "draw"}
                free = (x for x in candidates if x not in taken and self.sizes.get(x, size) == size)
                own.append(next(free))
                self.sizes[own[-1]] = size
        for name, labels in coords.items():
            if len(labels) != self.sizes.get(name):
                users = [site for site, own in self.names.items() if name in own]
                found = (
                    f"that axis of '{users[0]}' has length {self.sizes[name]}"
                    if users
                    else f"the axes are {list(self.sizes)}"
                )
                raise ValueError(
                    f"`coords` has {len(labels)} labels for '{name}', but {found}. Give one label "
                    "for each index."
                )
        self._coords = {name: as_labels(labels) for name, labels in coords.items()}

    def places_of(self, unit: str, info: ModelInfo) -> dict[str, int]:
        """The place of the axis `unit` in the observed sites, or else in the latents."""
        observed = info.of_kind("observed", "factor")
        known = list(dict.fromkeys(axis for name in observed for axis in self.names.get(name, [])))
        if unit not in known:
            if latents := [name for name in info.latents if unit in self.names[name]]:
                return {name: self.names[name].index(unit) for name in latents}
            raise ValueError(
                f"`unit` must name an axis of a site, but '{unit}' is none of {known}, those of "
                f"{', '.join(map(repr, observed))}. Use a plate's name, or give sf.map one."
            )
        for name in observed:
            if unit in self._wanted.get(name, []) and unit not in self.names[name]:
                raise ValueError(
                    f"`unit` must be one axis, but '{name}' has a '{unit}' of another length than "
                    "the rest, whose subjects would never be left out. Put all subjects on one "
                    "axis, or give the axes different names."
                )
        places = {
            name: own.index(unit)
            for name, site in observed.items()
            if unit in (own := self.names[name])[: len(site.batch_shape)]
        }
        if not places:
            raise ValueError(
                f"'{unit}' is an axis inside an event, so its parts cannot be left out one by one. "
                "Use a plate."
            )
        return places

    def dataset(
        self, sites: _Sites, chains: int | None, scored: Mapping[str, np.ndarray] | None = None
    ) -> "Dataset":
        """A group of these sites, whose first axis is of draws unless `chains` is None.

        A site in `scored` keeps only those entries, so that ArviZ can pair it with its terms. If
        they do not fill its axes, they are listed along one: its only axis, unless sites disagree
        about that, and otherwise `{name}_entry`.
        """
        variables, labels, places = {}, dict[str, object](self._coords), dict[str, tuple]()
        for name in (name for name in sites if name in self.names):
            values, axes = sites[name], self.names[name]
            is_scored = (scored or {}).get(name, np.array(True))
            if not is_scored.all():
                values = values[:, is_scored] if chains else values[is_scored]
                columns = {
                    axis: self._coords[axis][index] if axis in self._coords else index
                    for axis, index in zip(axes, np.argwhere(is_scored).T, strict=False)
                }
                sharing = [x for n, x in (scored or {}).items() if {*columns} & {*self.names[n]}]
                if len(columns) == 1 and all(np.array_equal(x, is_scored) for x in sharing):
                    labels |= columns
                else:
                    entry, rows = f"{name}_entry", zip(*columns.values(), strict=True)
                    labels[entry] = [", ".join(map(str, row)) for row in rows]
                    places |= {f"{name}_{axis}": (entry, x) for axis, x in columns.items()}
                    axes = [entry, *axes[is_scored.ndim :]]
            array = _with_nan(values) if chains is None else _by_chain(_with_nan(values), chains)
            # The terms of a site lack the axes of its event.
            variables[name] = [*("chain", "draw") * bool(chains), *axes][: array.ndim], array
        return _dataset(variables, labels).assign_coords(places)

    def by_entry(self, terms: _Sites, chains: int) -> tuple["Dataset", dict[str, np.ndarray]]:
        """The `log_likelihood` group, and which entries of each site it holds."""
        scored = {name: np.asarray(~np.ma.getmaskarray(x).all(0)) for name, x in terms.items()}
        # A mask that reads a latent may hide an entry in some draws, where it adds nothing.
        filled = {name: np.ma.MaskedArray(x.filled(0)) for name, x in terms.items()}
        return self.dataset(filled, chains, scored), scored

    def by_unit(self, name: str, terms: np.ndarray, chains: int, unit: str) -> "Dataset":
        return _dataset({name: (("chain", "draw", unit), _by_chain(terms, chains))}, self._coords)


def _wanted_names(site: SiteInfo, shape: Shape) -> list[str | None]:
    """For each axis of a site, the name of the loop or the plate that it belongs to."""
    names: list[str | None] = [x.name or ("unit" if x.is_map else "time") for x in site.axes]
    names += [None] * (len(shape) - len(names))
    # A deterministic site does not say where its batch ends, so the plates' sizes must.
    ends = range(len(shape), 0, -1) if site.kind == "deterministic" else [len(site.batch_shape)]
    for end in ends:
        if all(end + x.dim >= len(site.axes) and shape[end + x.dim] == x.size for x in site.plates):
            for plate in site.plates:
                names[end + plate.dim] = plate.name
            break
    return names


def _name_status_axes(wanted: dict[str, tuple[Shape, list[str | None]]]) -> None:
    """Name the axes of a named loop's status sites after those of the sites inside the loop."""
    for shape, names in list(wanted.values()):
        for axis, loop in enumerate(names):
            for field in ("active", "steps", "code"):
                own_shape, own = wanted.get(f"{loop}_{field}", ((), []))
                kept = [i for i in range(len(shape)) if i != axis or field == "active"]
                for place, i in zip(range(len(own)), kept, strict=False):
                    if own[place] is None and own_shape[place] == shape[i]:
                        own[place] = names[i]
