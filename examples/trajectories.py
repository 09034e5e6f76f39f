"""A list of lists, built under `jit`: the flights of a bouncing ball.

Each step appends a record to the current flight. A bounce appends that flight to the list of
flights and clears it. Python lists cannot do this in a compiled branch; `sf.Buffer` can.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

import scanflow as sf

GRAVITY, TIME_STEP, RESTITUTION = 9.81, 0.02, 0.8
NUM_STEPS, MAX_RECORDS, MAX_FLIGHTS = 200, 128, 8


class Ball(NamedTuple):
    height: jax.Array
    velocity: jax.Array


def fly(ball):
    velocity = ball.velocity - GRAVITY * TIME_STEP
    return Ball(ball.height + velocity * TIME_STEP, velocity)


def bounce(ball, flight, flights):
    return Ball(0.0, -RESTITUTION * ball.velocity), flight.clear(), flights.append(flight)


@jax.jit
def drop(height):
    """The completed flights of a ball let go at `height`."""

    def step(carry, _):
        ball, flight, flights = carry
        flight = flight.append(ball)
        ball = fly(ball)
        return sf.cond(ball.height <= 0, bounce, lambda *same: same, ball, flight, flights), None

    ball = Ball(height, jnp.zeros_like(height))
    flight = sf.Buffer.empty(MAX_RECORDS, like=ball)
    flights = sf.Buffer.empty(MAX_FLIGHTS, like=flight)
    (_, _, flights), _ = sf.scan(step, (ball, flight, flights), length=NUM_STEPS)
    return flights


def main():
    for number, flight in enumerate(drop(2.0).to_list(), start=1):
        records = flight.to_list()
        peak = max(ball.height for ball in records)
        print(f"flight {number}: {len(records)} records, peak {peak:.3f} m")
    heights = jnp.array([2.0, 4.0, 8.0])
    print(f"bounces from {heights} m, under vmap:", jax.vmap(drop)(heights).length)


if __name__ == "__main__":
    main()
