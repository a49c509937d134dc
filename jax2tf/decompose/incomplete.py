"""The regularised incomplete gamma and beta functions, summed until every element converges."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax2tf.decompose.approximation import choose, jax_value_at
from jax2tf.frontend.trees import Tree
from jax2tf.ir.table import Table

DECOMPOSITIONS = Table()
decomposition = DECOMPOSITIONS.add


def _gamma_sum(
    a: Array, x: Array, upper: Array, wanted: Array, *, with_derivative: bool = False
) -> list[Array]:
    """`P(a, x)`, or `Q(a, x)` where `upper`, over `_gamma_factor`; and its derivative in `a`.

    P is its power series without the first factor, `1 / a`. Q is Legendre's continued fraction,
    which Steed's method turns into a series too, so that one loop serves both.
    """
    eps = float(jnp.finfo(a.dtype).eps)

    def first(a: Array) -> tuple[Array, ...]:
        term = choose(upper, 1 / (x - a + 1), 1)
        return term, term, term

    def following(n: Array, a: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        total, term, quotient = state
        numerator = n * (n - a) * quotient
        quotient = 1 / (x - a + (2 * n + 1) - numerator)
        term = term * choose(upper, numerator * quotient, x / (a + n))
        return total + term, term, quotient

    def step(carry: Tree) -> Tree:
        n, active, states = carry
        if with_derivative:
            tangents = (jnp.ones_like(a), states[1])
            states = jax.jvp(lambda a, state: following(n, a, state), (a, states[0]), tangents)
        else:
            states = (following(n, a, states[0]),)
        moving = [lax.abs(term) > eps * lax.abs(total) for total, term, _ in states]
        return n + 1, active & (moving[0] | moving[-1]), states

    states = jax.jvp(first, (a,), (jnp.ones_like(a),)) if with_derivative else (first(a),)
    start = (jnp.ones((), a.dtype), wanted, states)
    _, _, summed = lax.while_loop(lambda carry: carry[1].any() & (carry[0] < 1 / eps), step, start)
    return [choose(wanted, final[0], initial[0]) for final, initial in zip(summed, states)]


def _gamma_factor(a: Array, x: Array) -> Array:
    return lax.exp(a * lax.log(x) - x - lax.lgamma(a))


def _gamma_tails(a: Array, x: Array) -> tuple[Array, Array]:
    """`P(a, x)` and `Q(a, x)`. One is summed, and the other is its complement."""
    a, x = jnp.broadcast_arrays(a, x)
    upper = (x >= 1) & (x > a)
    factor = _gamma_factor(a, x)
    (total,) = _gamma_sum(a, x, upper, (factor > 0) & (a > 0))
    tail = choose(factor == 0, 0, factor * choose(upper, total, total / a))

    is_infinite = a == math.inf
    tail = choose((x == 0) | (a == 0) | (x == math.inf) | is_infinite, 0, tail)
    tail = choose(is_infinite & (x >= 1), jax_value_at(lax.igamma, "inf", "1"), tail)
    tail = choose(is_infinite & (x == math.inf), jax_value_at(lax.igamma, "inf", "inf"), tail)
    undefined = ~((x >= 0) & (a >= 0)) | ((a == 0) & (x == 0))
    tail = choose(undefined, math.nan, tail)
    upper = upper | (a == 0)
    return choose(upper, 1 - tail, tail), choose(upper, tail, 1 - tail)


@decomposition("igamma")
def igamma(a: Array, x: Array) -> Array:
    degenerate = (a == 0) & (x > 0) & (x < 1)
    return choose(degenerate, jax_value_at(lax.igamma, "0", "0.5"), _gamma_tails(a, x)[0])


@decomposition("igammac")
def igammac(a: Array, x: Array) -> Array:
    return _gamma_tails(a, x)[1]


def _gamma_derivative(a: Array, x: Array, scale: Array) -> Array:
    """The derivative of `P(a, x)` in `a`, with `scale` in place of `x^a e^-x / gamma(a)`."""
    a, x = jnp.broadcast_arrays(a, x)
    upper = (x > 1) & (x > a)
    wanted = (_gamma_factor(a, x) > 0) & (a > 0)
    total, derivative = _gamma_sum(a, x, upper, wanted, with_derivative=True)
    derivative = derivative + total * (lax.log(x) - lax.digamma(choose(upper, a, a + 1)))
    derivative = choose(x == 0, 0, scale * choose(upper, -derivative, derivative / a))
    return choose((x >= 0) & (a > 0), derivative, math.nan)


@decomposition("igamma_grad_a")
def igamma_grad_a(a: Array, x: Array) -> Array:
    return _gamma_derivative(a, x, _gamma_factor(a, x))


@decomposition("random_gamma_grad")
def random_gamma_grad(a: Array, sample: Array) -> Array:
    return _gamma_derivative(a, sample, -sample)


def _beta_fraction(a: Array, b: Array, x: Array) -> Array:
    """The continued fraction of DLMF 8.17.22 by Lentz's method, two levels a step."""
    eps = float(jnp.finfo(a.dtype).eps)
    steps = 300 if a.dtype == np.float64 else 100

    def away_from_zero(value: Array) -> Array:
        return choose(lax.abs(value) < eps / 2, eps / 2, value)

    def step(carry: Tree) -> Tree:
        m, active, fraction, above, below = carry
        even = m * (b - m) * x / ((a + (2 * m - 1)) * (a + 2 * m))
        odd = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + (2 * m + 1)))
        for numerator in (even, odd):
            above, below = (
                away_from_zero(1 + numerator / above),
                away_from_zero(1 + numerator / below),
            )
            change = above / below
            fraction = choose(active, fraction * change, fraction)
        return m + 1, active & (lax.abs(change - 1) > eps / 2), fraction, above, below

    below = away_from_zero(1 - (a + b) * x / (a + 1))
    start = (jnp.ones((), a.dtype), x > 0, 1 / below, jnp.ones_like(x), below)
    return lax.while_loop(lambda carry: carry[1].any() & (carry[0] <= steps), step, start)[2]


@decomposition("regularized_incomplete_beta")
def regularized_incomplete_beta(a: Array, b: Array, x: Array) -> Array:
    a, b, x = jnp.broadcast_arrays(a, b, x)
    # The fraction converges quickly on the near side of the mode; mirror the other side onto it.
    near = x < (a + 1) / (a + b + 2)
    p, q, y = choose(near, a, b), choose(near, b, a), choose(near, x, 1 - x)
    log_beta = lax.lgamma(p) + (lax.lgamma(q) - lax.lgamma(p + q))
    tail = lax.exp(lax.log(y) * p + lax.log1p(-y) * q - log_beta) / p * _beta_fraction(p, q, y)
    value = choose(near, tail, 1 - tail)

    all_at_zero, all_at_one = (a == 0) | (b == math.inf), (b == 0) | (a == math.inf)
    value = choose(all_at_zero, (x != 0).astype(x.dtype), value)
    value = choose(all_at_one, (x == 1).astype(x.dtype), value)
    defined = (a >= 0) & (b >= 0) & (x >= 0) & (x <= 1) & ~(all_at_zero & all_at_one)
    return choose(defined, value, math.nan)
