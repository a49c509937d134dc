"""JAX's answers for the samples of one entry. On a made-up input, a loop need not end."""

from collections.abc import Sequence

import jax

from jax2tf.errors import InputError, summary
from jax2tf.exporting import python_paths
from jax2tf.exporting.oracle import NO_LIMIT, Answer, FailedCheck, Oracle
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.inputs import Feeds
from jax2tf.frontend.random_inputs import sizes_text

# Turns of while loops: at first, and at most. The limit grows while runs stay within the seconds.
_FIRST_LIMIT, _LAST_LIMIT, _GROWTH, _PATIENCE = 2**10, 2**22, 8, 2.0
_SPARE_TURNS = 100


class Endless(InputError):
    """A while loop has not ended."""


def turns_allowed(usual: int) -> int:
    """For inputs like one that took these turns."""
    return min(_GROWTH * usual + _SPARE_TURNS, NO_LIMIT)


class Answers:
    def __init__(self, entry: Entry) -> None:
        self._entry, self.oracle = entry, Oracle(entry)
        # The most that any answer took.
        self.turns, self.seconds = 0, 0.0
        self._is_patient = True

    def to_real(self, feeds: Feeds, weights: Sequence[jax.Array]) -> Answer:
        self._is_patient = False
        return self._noted(self._run(feeds, weights, NO_LIMIT))

    def to_made_up(self, feeds: Feeds, weights: Sequence[jax.Array]) -> Answer:
        """Until a loop has once outlasted that, it gets as many turns as a few seconds allow."""
        limit = max(_FIRST_LIMIT, turns_allowed(self.turns))
        while (answer := self._run(feeds, weights, limit)).turns >= limit:
            limit *= _GROWTH
            self._is_patient &= limit <= _LAST_LIMIT and answer.seconds < _PATIENCE
            if not self._is_patient:
                raise Endless(f"a while loop has not ended in JAX after {answer.turns} turns")
        return self._noted(answer)

    def to_probe(self, feeds: Feeds, weights: Sequence[jax.Array]) -> Answer:
        """It may not take much longer than the samples did."""
        if (answer := self._run(feeds, weights, limit := turns_allowed(self.turns))).turns >= limit:
            raise Endless(f"a while loop has not ended in JAX after {limit} turns")
        self.seconds = max(self.seconds, answer.seconds)
        return answer

    def _noted(self, answer: Answer) -> Answer:
        self.turns, self.seconds = max(self.turns, answer.turns), max(self.seconds, answer.seconds)
        return answer

    def _run(self, feeds: Feeds, weights: Sequence[jax.Array], most_turns: int) -> Answer:
        try:
            return self.oracle.run(feeds, weights, most_turns)
        except FailedCheck:
            raise
        except Exception as error:  # The user's code is traced here, and may raise anything.
            sizes = self._entry.sizes_of(feeds)
            if not (cause := python_paths.explanation(self._entry, sizes)):
                raise
            raise InputError(
                f"with {sizes_text(sizes)}, {self._entry.name} is not the function that was traced "
                f"({summary(error):.300}). {cause}"
            ) from error
