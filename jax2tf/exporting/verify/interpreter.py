"""Evaluating a jaxpr with a limit on its loops, and recording which branches it takes.

A loop in XLA cannot be interrupted, so the limit has to be part of the program.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from jax2tf.frontend import checks, compat
from jax2tf.frontend.importer import CALLS, called_jaxpr
from jax2tf.frontend.source import Source
from jax2tf.frontend.trees import Function, Tree

Arrays = Sequence[Tree]
# Locates an equation or an inner jaxpr: alternately an equation's index and that of its jaxpr.
_Path = tuple[int, ...]
Apply = Callable[[JaxprEqn, Arrays], Arrays]


class Branch(NamedTuple):
    """A branch of a `cond`, or the body of a `while`."""

    text: str
    number: int  # Among those with this text, as in each layer of a model.


class Coverage(NamedTuple):
    """What a run has done so far: all its loops' iterations, and a flag for each branch taken."""

    iterations: jax.Array
    reached: jax.Array


_Result = tuple[Arrays, Coverage]
# The carry of an interpreted while loop: its condition, its own carry, and the coverage.
_Loop = tuple[jax.Array, Arrays, Coverage]


def apply(equation: JaxprEqn, operands: Arrays) -> Arrays:
    with equation.ctx.manager:
        return compat.bind(equation.primitive, operands, equation.params)


def _inner_jaxprs(equation: JaxprEqn) -> Sequence[compat.Jaxpr]:
    """The jaxprs inside an equation that the interpreter may evaluate itself."""
    name, params = equation.primitive.name, equation.params
    if name in CALLS:
        return [called_jaxpr(equation)]
    if name == "cond":
        is_choice = not (params.get("branches_platforms") or checks.is_equinox_check(equation))
        return params["branches"] if is_choice else []
    keys = {"while": ("cond_jaxpr", "body_jaxpr"), "scan": ("jaxpr",)}.get(name, ())
    return [params[key] for key in keys]


def _branches(
    jaxpr: compat.Jaxpr, path: _Path = (), caller: Source | None = None
) -> Iterator[tuple[_Path, str]]:
    """Yield the path and a description of each branch, at any depth."""
    for index, equation in enumerate(jaxpr.eqns):
        name, inner = equation.primitive.name, _inner_jaxprs(equation)
        for number, body in enumerate(inner):
            own, source = (*path, index, number), Source.of(equation, caller)
            if name == "cond" and len(inner) == 2:
                yield own, f"the {bool(number)} branch of the conditional at {source}"
            elif name == "cond":
                yield own, f"branch {number} of the switch at {source}"
            elif name == "while" and number:
                yield own, f"the body of the loop at {source}"
            yield from _branches(body, own, source)


def has_branches(jaxpr: compat.Jaxpr) -> bool:
    return any(
        e.primitive.name in ("cond", "while") and _inner_jaxprs(e) for e in compat.equations(jaxpr)
    )


def find_branches(jaxpr: compat.Jaxpr) -> dict[_Path, Branch]:
    """The jaxpr's branches at any depth, in the order of the flags in `Coverage.reached`."""
    counts = collections.defaultdict[str, Iterator[int]](itertools.count)
    return {path: Branch(text, next(counts[text])) for path, text in _branches(jaxpr)}


def interpret(
    jaxpr: compat.Jaxpr,
    consts: Arrays,
    args: Arrays,
    max_iterations: jax.Array,
    custom: Apply | None,
) -> _Result:
    """Evaluate a jaxpr without refs, in a form that JAX can trace and so compile.

    After `max_iterations` in all, every loop stops. `custom` takes the place of `apply`.
    """
    flags = {path: index for index, path in enumerate(find_branches(jaxpr))}
    coverage = Coverage(jnp.int32(0), jnp.zeros(len(flags), bool))
    return _Interpreter(flags, max_iterations, custom).jaxpr(jaxpr, (), args, coverage, consts)


class _Interpreter:
    def __init__(
        self, flags: dict[_Path, int], max_iterations: jax.Array, custom: Apply | None
    ) -> None:
        self._flags, self._max_iterations, self._apply = flags, max_iterations, custom
        # Unless there is a custom `apply`, only equations with a branch inside are interpreted.
        self._enclosing = {path[:end] for path in flags for end in range(len(path))}

    def jaxpr(
        self,
        jaxpr: compat.Jaxpr,
        path: _Path,
        args: Arrays,
        coverage: Coverage,
        consts: Arrays | None = None,
    ) -> _Result:
        jaxpr = compat.closed(jaxpr)
        given = [*(jaxpr.consts if consts is None else consts), *args]
        values = dict(zip([*jaxpr.jaxpr.constvars, *jaxpr.jaxpr.invars], given, strict=True))
        if path in self._flags:
            flag = jnp.arange(len(self._flags)) == self._flags[path]
            coverage = coverage._replace(reached=coverage.reached | flag)

        def read(atoms: Sequence[Tree]) -> Arrays:
            return [x.val if isinstance(x, Literal) else values[x] for x in atoms]

        for index, equation in enumerate(jaxpr.eqns):
            operands = read(equation.invars)
            results, coverage = self._equation(equation, (*path, index), operands, coverage)
            values.update(zip(equation.outvars, results))
        outputs = zip(read(jaxpr.jaxpr.outvars), jaxpr.out_avals)
        arrays = [jnp.asarray(x, a.dtype) if type(x) in (int, float) else x for x, a in outputs]
        return arrays, coverage

    def _equation(
        self, equation: JaxprEqn, path: _Path, args: Arrays, coverage: Coverage
    ) -> _Result:
        inner = _inner_jaxprs(equation) if self._apply or path in self._enclosing else ()
        if not inner:
            return (self._apply or apply)(equation, args), coverage
        bodies = [functools.partial(self.jaxpr, j, (*path, n)) for n, j in enumerate(inner)]
        with equation.ctx.manager:
            match equation.primitive.name:
                case "cond":
                    results, coverage = lax.switch(args[0], bodies, args[1:], coverage)
                    return results, coverage
                case "while":
                    return self._while(equation, bodies, args, coverage)
                case "scan":
                    return self._scan(equation, bodies[0], args, coverage)
            return bodies[0](args, coverage)

    def _while(
        self, equation: JaxprEqn, bodies: Sequence[Function], args: Arrays, coverage: Coverage
    ) -> _Result:
        split = equation.params["cond_nconsts"]
        carried = split + equation.params["body_nconsts"]

        def with_condition(state: Arrays, coverage: Coverage) -> _Loop:
            (running,), coverage = bodies[0]([*args[:split], *state], coverage)
            return jnp.asarray(running), state, coverage

        def iterate(loop: _Loop) -> _Loop:
            running, old, coverage = loop
            new, coverage = bodies[1]([*args[split:carried], *old], coverage)
            if running.ndim:  # Under vmap, the examples that are done keep their values.
                axes = tuple(range(running.ndim))
                masks = (lax.broadcast_in_dim(running, x.shape, axes) for x in old)
                new = list(map(lax.select, masks, new, old))
            return with_condition(new, coverage._replace(iterations=coverage.iterations + 1))

        def should_continue(loop: _Loop) -> jax.Array:
            return loop[0].any() & (loop[2].iterations < self._max_iterations)

        first = with_condition(args[carried:], coverage)
        return lax.while_loop(should_continue, iterate, first)[1:]

    def _scan(
        self, equation: JaxprEqn, body: Function, args: Arrays, coverage: Coverage
    ) -> _Result:
        captured, carried = compat.scan_layout(equation)

        def step(loop: _Result, rows: Arrays) -> tuple[_Result, Arrays]:
            results, coverage = body([*args[:captured], *loop[0], *rows], loop[1])
            return (results[:carried], coverage), results[carried:]

        first, rows = args[captured : captured + carried], args[captured + carried :]
        layout = {key: equation.params[key] for key in ("length", "reverse")}
        (last, coverage), stacked = lax.scan(step, (first, coverage), rows, **layout)
        return [*last, *stacked], coverage
