"""Seeded random programs, made of the statements in `program_statements`."""

import itertools
import random
from dataclasses import dataclass, replace

import numpy as np
import numpyro
import numpyro.distributions as dist
from support import program_statements as st


@dataclass(frozen=True)
class Program:
    width: int
    data: dict
    body: tuple

    def __call__(self, flow):
        weight = numpyro.sample(flow.name("weight"), dist.Normal(0.5, 0.5))
        context = st.Context(flow, weight, self.width, self.data)
        # The integer memory is promoted, in dtype and shape, by the first statement to write it.
        end = context.summary(context.run(self.body, st.State(weight, 0)))
        numpyro.sample(flow.name("end"), dist.Normal(end), obs=0.3)


@dataclass(frozen=True)
class Place:
    """What surrounds a statement, which decides what it may be."""

    data_shape: tuple = ()
    exits: tuple = ()
    elementwise: bool = False
    masked: bool = False
    plate_due: int = 0


class Generator:
    """Builds a program around a spine, such as `scan cond`: a scan that holds a cond.

    Everything else is random: what stands beside the spine, lengths, shapes and predicates.
    """

    def __init__(self, spine, seed, strategy=None, families=tuple(st.FAMILIES)):
        self.random = random.Random(f"{spine} {seed}")
        self.numbers = np.random.default_rng(self.random.getrandbits(32))
        self.counter = itertools.count()
        self.strategy, self.families = strategy, families
        self.width = self.random.choice([2, 3, 4])
        self.data = {}
        self.program = Program(self.width, self.data, self.nest(spine.split(), Place()))

    def chance(self, probability):
        return self.random.random() < probability

    def fresh(self, stem):
        return f"{stem}{next(self.counter)}"

    def size(self):
        # An axis as long as another one is where time and batch get mixed up.
        return self.width if self.chance(0.5) else self.random.choice([1, 3, 4, 5])

    def datum(self, stem, place):
        name = self.fresh(stem)
        self.data[name] = self.numbers.normal(size=place.data_shape)
        return name

    def predicate(self, place, threshold, reads_state=None):
        reads_state = self.chance(0.6) if reads_state is None else reads_state
        return st.Predicate(self.datum("test", place), threshold, reads_state)

    def layout(self, place):
        wide = ["event"] if place.elementwise else ["event", "batch", "plate"]
        return "scalar" if self.chance(0.6) else self.random.choice(wide)

    def latent(self, place):
        family = self.random.choice(self.families)
        return st.Latent(self.fresh(family), family, self.layout(place))

    def observe(self, place):
        return st.Observe(self.datum("y", place), self.layout(place))

    def simple(self, place):
        makers = [
            self.observe,
            lambda place: st.Recurrence(self.datum("input", place)),
            lambda place: st.ShiftRegister(),
            lambda place: st.Factor(self.datum("factor", place)),
            lambda place: st.Deterministic(self.fresh("seen")),
        ]
        return self.random.choice(makers)(place)

    def exit(self, place):
        kind = self.random.choice(place.exits)
        pred = self.predicate(place, threshold=0.7)
        return kind(pred) if kind is st.ContinueIf else kind(pred, self.random.randint(1, 5))

    def nest(self, spine, place):
        return (getattr(self, spine[0])(spine[1:], place),) if spine else ()

    def block(self, spine, place):
        statements = [*self.nest(spine, place), self.simple(place)]
        if not spine:
            statements.append(self.observe(place))
        if not place.masked and self.chance(0.5 if spine else 1):
            statements.append(self.latent(place))
        if place.exits:
            count = self.random.choice([0, 1] if spine else [0, 1, 1, 1, 2, 2])
            statements += [self.exit(place) for _ in range(count)]
        self.random.shuffle(statements)
        return tuple(statements)

    def block_with_inputs(self, make_block, spine, place, size):
        known = set(self.data)
        body = make_block(spine, replace(place, data_shape=(*place.data_shape, size)))
        return tuple(name for name in self.data if name not in known), body

    def loop_place(self, place):
        returns = [kind for kind in place.exits if kind is st.ReturnIf]
        return replace(place, exits=(st.BreakIf, st.ContinueIf, *returns), plate_due=0)

    def scan(self, spine, place):
        length = self.size()
        inputs, body = self.block_with_inputs(self.block, spine, self.loop_place(place), length)
        strategy = self.random.choice(["auto", "auto", "sequential"])
        return st.Scan(
            name=self.fresh("scan"),
            length=length,
            reverse=self.chance(0.4),
            strategy=self.strategy or strategy,
            until_code=self.random.choice([0, 0, 0, 0, 1, 7]),
            plate=place.plate_due,
            inputs=inputs,
            body=body,
        )

    def while_loop(self, spine, place):
        stop = self.predicate(place, threshold=0.9, reads_state=True)
        body = self.block(spine, self.loop_place(place))
        return st.While(self.fresh("while"), self.size(), place.plate_due, stop, body)

    def branches(self, spine, place, count):
        blocks = [self.block(spine, place)] + [(self.simple(place),) for _ in range(count - 1)]
        if not place.masked and self.chance(0.6):
            name, layout = self.fresh("shared"), self.layout(place)
            families = self.random.sample(list(st.FAMILIES), count)
            blocks = [
                (st.Latent(name, family, layout), *block)
                for family, block in zip(families, blocks, strict=True)
            ]
        self.random.shuffle(blocks)
        return tuple(blocks)

    def cond(self, spine, place):
        return st.Cond(self.predicate(place, threshold=0.0), self.branches(spine, place, 2))

    def switch(self, spine, place):
        return st.Switch(self.predicate(place, threshold=0.0), self.branches(spine, place, 3))

    def function(self, spine, place):
        body = self.block(spine, replace(place, exits=(*place.exits, st.ReturnIf, st.ReturnIf)))
        last = self.exit(replace(place, exits=(st.ReturnIf,)))
        return st.Function(self.fresh("function"), (*body, last, self.observe(place)))

    def population(self, spine, place, through, plate_around=False, plate_inside=False):
        size = max(self.size(), 2)
        elementwise = through == "broadcast"
        place = replace(place, exits=(), elementwise=elementwise, plate_due=size * plate_inside)
        inputs, body = self.block_with_inputs(self.nest, spine, place, size)
        return st.Population(size, through, size * plate_around, inputs, body)

    def map(self, spine, place):
        return self.population(spine, place, "map")

    def elementwise(self, spine, place):
        return self.population(spine, place, "broadcast")

    def plate_around(self, spine, place):
        return self.population(spine, place, "broadcast", plate_around=True)

    def plate_inside(self, spine, place):
        return self.population(spine, place, "broadcast", plate_inside=True)

    def lax(self, spine, place):
        return st.Handled(
            "scale", 1.0, (st.LaxCode(self.datum("rounds", place)), *self.block(spine, place))
        )

    def buffer(self, spine, place):
        return st.Collect(self.datum("start", place), self.random.choice([2, 7]))

    def scale(self, spine, place):
        return st.Handled("scale", self.random.uniform(0.3, 3), self.block(spine, place))

    def scope(self, spine, place):
        return st.Handled("scope", self.fresh("scope"), self.block(spine, place))

    def mask(self, spine, place):
        pred = self.predicate(place, threshold=-0.3)
        return st.Handled("mask", pred, self.block(spine, replace(place, masked=True)))


def generate(spine, seed, **choices):
    return Generator(spine, seed, **choices).program
