"""A jaxpr, run so that its loops are bounded and it says which branches it took."""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from jax2tf.frontend import checks, compat
from jax2tf.frontend.importer import CALLS, called_jaxpr
from jax2tf.frontend.source import Source

Arrays = Sequence[Any]
# An equation's place in its jaxpr, after those of the equations and the jaxprs around it.
_Path = tuple[int, ...]
Apply = Callable[[JaxprEqn, Arrays], Arrays]


class Branch(NamedTuple):
    text: str
    # Among those with this text, as in each layer of a model.
    number: int


class Tracks(NamedTuple):
    """What a run has left: the turns of all its while loops, and a flag for each branch."""

    turns: jax.Array
    reached: jax.Array


def apply(equation: JaxprEqn, operands: Arrays) -> Arrays:
    with equation.ctx.manager:
        return compat.bind(equation.primitive, operands, equation.params)


def _inner(equation: JaxprEqn) -> Sequence[compat.Jaxpr]:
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
    for place, equation in enumerate(jaxpr.eqns):
        name, inner = equation.primitive.name, _inner(equation)
        for number, body in enumerate(inner):
            own, source = (*path, place, number), Source.of(equation, caller)
            if name == "cond" and len(inner) == 2:
                yield own, f"the {bool(number)} branch of the conditional at {source}"
            elif name == "cond":
                yield own, f"branch {number} of the switch at {source}"
            elif name == "while" and number:
                yield own, f"the body of the loop at {source}"
            yield from _branches(body, own, source)


def has_branches(jaxpr: compat.Jaxpr) -> bool:
    return any(e.primitive.name in ("cond", "while") and _inner(e) for e in compat.equations(jaxpr))


class Interpreter:
    def __init__(self, jaxpr: compat.Jaxpr) -> None:
        self.jaxpr = compat.plain_arrays_only(jaxpr)
        found, counts = dict(_branches(self.jaxpr)), collections.Counter[str]()
        self.branches = []
        for text in found.values():
            self.branches.append(Branch(text, counts[text]))
            counts[text] += 1
        self._flags = {path: place for place, path in enumerate(found)}

    def __call__(
        self, consts: Arrays, args: Arrays, most_turns: jax.Array, each: Apply | None = None
    ) -> tuple[Arrays, Tracks]:
        """After `most_turns`, every loop stops. `each` is what applies a primitive."""
        tracks = Tracks(jnp.int32(0), jnp.zeros(len(self.branches), bool))
        run = _Run(self._flags, most_turns, each)
        return run.jaxpr(self.jaxpr, (), args, tracks, consts)


class _Run:
    def __init__(self, flags: dict[_Path, int], most_turns: jax.Array, each: Apply | None) -> None:
        self._flags, self._most_turns, self._each = flags, most_turns, each
        self._enclosing = {path[:end] for path in flags for end in range(len(path))}

    def jaxpr(
        self,
        jaxpr: compat.Jaxpr,
        path: _Path,
        args: Arrays,
        tracks: Tracks,
        consts: Arrays | None = None,
    ) -> tuple[Arrays, Tracks]:
        jaxpr = compat.closed(jaxpr)
        given = [*(jaxpr.consts if consts is None else consts), *args]
        values = dict(zip([*jaxpr.jaxpr.constvars, *jaxpr.jaxpr.invars], given, strict=True))
        if path in self._flags:
            flag = jnp.arange(len(self._flags)) == self._flags[path]
            tracks = tracks._replace(reached=tracks.reached | flag)

        def read(atoms: Sequence[Any]) -> Arrays:
            return [x.val if isinstance(x, Literal) else values[x] for x in atoms]

        for place, equation in enumerate(jaxpr.eqns):
            results, tracks = self._equation(
                equation, (*path, place), read(equation.invars), tracks
            )
            values.update(zip(equation.outvars, results))
        outputs = zip(read(jaxpr.jaxpr.outvars), jaxpr.out_avals)
        return [
            jnp.asarray(x, a.dtype) if type(x) in (int, float) else x for x, a in outputs
        ], tracks

    def _equation(
        self, equation: JaxprEqn, path: _Path, args: Arrays, tracks: Tracks
    ) -> tuple[Arrays, Tracks]:
        inner = _inner(equation) if self._each or path in self._enclosing else ()
        if not inner:
            return (self._each or apply)(equation, args), tracks
        bodies = [functools.partial(self.jaxpr, j, (*path, n)) for n, j in enumerate(inner)]
        with equation.ctx.manager:
            match equation.primitive.name:
                case "cond":
                    return lax.switch(args[0], bodies, args[1:], tracks)
                case "while":
                    return self._while(equation, bodies, args, tracks)
                case "scan":
                    return self._scan(equation, bodies[0], args, tracks)
            return bodies[0](args, tracks)

    def _while(
        self, equation: JaxprEqn, bodies: Sequence[Callable[..., Any]], args: Arrays, tracks: Tracks
    ) -> tuple[Arrays, Tracks]:
        split = equation.params["cond_nconsts"]
        carried = split + equation.params["body_nconsts"]

        def tested(state: Arrays, tracks: Tracks) -> tuple[jax.Array, Arrays, Tracks]:
            (running,), tracks = bodies[0]([*args[:split], *state], tracks)
            return jnp.asarray(running), state, tracks

        def turn(loop: tuple[jax.Array, Arrays, Tracks]) -> tuple[jax.Array, Arrays, Tracks]:
            running, old, tracks = loop
            new, tracks = bodies[1]([*args[split:carried], *old], tracks)
            if running.ndim:  # Under vmap, the examples that are done stand still.
                axes = tuple(range(running.ndim))
                masks = (lax.broadcast_in_dim(running, x.shape, axes) for x in old)
                new = list(map(lax.select, masks, new, old))
            return tested(new, tracks._replace(turns=tracks.turns + 1))

        def goes_on(loop: tuple[jax.Array, Arrays, Tracks]) -> jax.Array:
            return loop[0].any() & (loop[2].turns < self._most_turns)

        return lax.while_loop(goes_on, turn, tested(args[carried:], tracks))[1:]

    def _scan(
        self, equation: JaxprEqn, body: Callable[..., Any], args: Arrays, tracks: Tracks
    ) -> tuple[Arrays, Tracks]:
        captured, carried = compat.scan_layout(equation)

        def step(loop: tuple[Arrays, Tracks], rows: Arrays) -> tuple[tuple[Arrays, Tracks], Arrays]:
            results, tracks = body([*args[:captured], *loop[0], *rows], loop[1])
            return (results[:carried], tracks), results[carried:]

        first, rows = args[captured : captured + carried], args[captured + carried :]
        layout = {key: equation.params[key] for key in ("length", "reverse")}
        (last, tracks), stacked = lax.scan(step, (first, tracks), rows, **layout)
        return [*last, *stacked], tracks
