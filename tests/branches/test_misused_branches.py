"""Each misuse of a branch, a while loop or a return gets an error that names its cause."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers

import scanflow as sf

YES = jnp.array(True)


def refused(*naming):
    """The message has every one of these patterns, in any order."""
    pattern = "(?is)" + "".join(f"(?=.*(?:{part}))" for part in naming)
    return pytest.raises((ValueError, TypeError), match=pattern)


def one():
    return 1.0


@pytest.mark.parametrize(
    "pred", [0.5, jnp.array(1.0), jnp.ones(3)], ids=["python", "scalar", "wide"]
)
def test_float_predicate(pred):
    with refused("cond", "float"):
        sf.cond(pred, one, one)
    with refused("switch", "float"):
        sf.switch(pred, [one, one])


@pytest.mark.parametrize("pred", [True, YES], ids=["python", "array"])
def test_branch_that_is_not_callable(pred):
    with refused("false_fun", "callable|function"):
        sf.cond(pred, one, 2.0)
    with refused("branch", "1", "callable|function"):
        sf.switch(pred * 0, [one, None])


def test_switch_without_branches():
    with refused("switch", "branch"):
        sf.switch(jnp.array(0), [])


@pytest.mark.parametrize("operands", [(), (1.0, 2.0)])
def test_wrong_number_of_operands(operands):
    with refused("true_fun", "operand"):
        sf.cond(YES, lambda x: x, lambda *xs: 0.0, *operands)


def test_operands_given_both_ways():
    with refused("operand"):
        sf.cond(YES, jnp.sin, jnp.cos, 1.0, operand=2.0)


def test_type_error_inside_a_branch_is_left_alone():
    def faulty(x):
        raise TypeError("the user's own")

    with pytest.raises(TypeError, match="^the user's own"):
        sf.cond(YES, faulty, faulty, 1.0)


@pytest.mark.parametrize(
    "other",
    [jnp.ones(4), None, (jnp.ones(3), 1.0)],
    ids=["shapes that do not broadcast", "none against an array", "structure"],
)
def test_outputs_that_do_not_match(other):
    with refused("true", "false", "price"):
        sf.cond(YES, lambda: {"id": 1, "price": jnp.ones(3)}, lambda: {"id": 2, "price": other})


def test_switch_names_the_two_branches_that_differ():
    branches = [lambda size=size: {"price": jnp.ones(size)} for size in (7, 7, 7, 9)]
    with refused("price", r"\b[012]\b", r"\b3\b"):
        sf.switch(jnp.array(0), branches)


def test_lists_of_different_lengths_point_to_buffer():
    with refused("Buffer"):
        sf.cond(YES, lambda items: [*items, 3.0], lambda items: items, [1.0, 2.0])


def test_elementwise_predicate_that_does_not_fit_an_output():
    with refused("price"):
        sf.cond(jnp.array([True, False]), *[lambda: {"price": jnp.ones(3)}] * 2)


@pytest.mark.parametrize(
    ("first", "second", "obs"),
    [
        (dist.Normal(jnp.zeros(3)), dist.Normal(), None),
        (dist.Dirichlet(jnp.ones(3)), dist.Normal(jnp.zeros(3)).to_event(1), None),
        (dist.Normal(), dist.Normal(), 1.0),
        (dist.Normal(), dist.Poisson(1.0), None),
    ],
    ids=["shape", "unconstrained shape", "latent and observed", "continuous and discrete"],
)
def test_shared_site_that_differs_too_much(first, second, obs):
    def draw(distribution, obs=None):
        numpyro.sample("rate", distribution, obs=obs)

    with refused("rate"), handlers.seed(rng_seed=0):
        sf.cond(YES, lambda: draw(first), lambda: draw(second, obs))


def test_site_without_the_axes_of_an_elementwise_predicate():
    def draw():
        numpyro.sample("rate", dist.Normal())

    with refused("rate"), handlers.seed(rng_seed=0):
        sf.cond(jnp.array([True, False]), draw, lambda: None)


@pytest.mark.parametrize("name", ["break_if", "continue_if", "return_if"])
def test_exit_in_a_branch_with_nothing_to_leave(name):
    with refused(name):
        sf.cond(YES, lambda: getattr(sf, name)(YES), lambda: None)


def test_return_outside_an_early_return_function():
    with refused("return_if", "early_return"):
        sf.return_if(YES)


def test_float_predicate_of_a_return():
    with refused("return_if", "float"):
        sf.early_return(lambda: sf.return_if(jnp.array(0.5)))()


def test_returned_value_that_does_not_match_the_final_one():
    @sf.early_return
    def quote():
        sf.return_if(YES, {"price": jnp.ones(4)})
        return {"price": jnp.ones(3)}

    with refused("price"):
        quote()


@pytest.mark.parametrize("max_steps", [-1, 2.5, None])
def test_while_loop_bound_that_is_not_a_count(max_steps):
    with refused("max_steps"):
        sf.while_loop(lambda x: x < 3, lambda x: x + 1, 0, max_steps=max_steps)


def test_while_loop_with_a_float_condition():
    with refused("while_loop|cond_fun", "float"):
        sf.while_loop(lambda x: 3 - x, lambda x: x + 1, 0.0, max_steps=5)


def test_while_loop_with_a_carry_that_grows():
    def body(carry):
        return {"trail": jnp.append(carry["trail"], 1.0)}

    with refused("trail"):
        sf.while_loop(lambda c: c["trail"].sum() < 5, body, {"trail": jnp.ones(2)}, max_steps=5)


def test_buffer_with_a_wide_when():
    with refused("when"):
        sf.Buffer.empty(3, 0.0).append(1.0, when=jnp.array([True, False]))


def test_buffer_item_of_the_wrong_shape():
    with refused("price"):
        sf.Buffer.empty(3, {"price": jnp.zeros(2)}).append({"price": jnp.zeros(5)})


def test_buffer_under_an_elementwise_predicate():
    # The capacity equals the width, so that the buffer's data could pass for a batch.
    pred, buffer = jnp.array([True, False]), sf.Buffer.empty(2, 0.0)

    def step(buffer, x):
        sf.break_if(pred)
        return buffer.append(x), None

    with refused("map"):
        sf.cond(pred, lambda buffer: buffer.append(1.0), lambda buffer: buffer, buffer)
    with refused("map"):
        sf.scan(step, buffer, jnp.ones(2))
