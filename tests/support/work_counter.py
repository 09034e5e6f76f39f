"""Counts how often compiled code really runs a piece of work."""

import jax


class WorkCounter:
    """`counter(x)` is `x`, and counts one for each run of it and one for each backward pass."""

    def __init__(self):
        self.runs = 0

        @jax.custom_vjp
        def counted(x):
            jax.debug.callback(self._count)
            return x

        counted.defvjp(lambda x: (counted(x), None), lambda _, cotangent: (counted(cotangent),))
        self._counted = counted

    def __call__(self, x):
        return self._counted(x)

    def _count(self):
        self.runs += 1

    def during(self, f, *args):
        self.runs = 0
        jax.block_until_ready(f(*args))
        jax.effects_barrier()
        return self.runs
