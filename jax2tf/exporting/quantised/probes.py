"""Inputs that the examples did not show, made from them: longer ones, other modes, long streams.

A quantised model has to hold its budget on each of these too. They never calibrate.
"""

import itertools
import re
from collections.abc import Mapping, Sequence

import numpy as np

from jax2tf import dims, dtypes
from jax2tf.backends.common.interface import Sample, Samples
from jax2tf.dims import Dim
from jax2tf.exporting.quantised.datasets import Dataset, run_in_jax
from jax2tf.exporting.verify.reference import Reference
from jax2tf.exporting.verify.size_limits import largest_array
from jax2tf.exporting.verify.thresholds import Thresholds, find_thresholds
from jax2tf.frontend import compat
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.input_ranges import InputRange, range_of
from jax2tf.frontend.inputs import Feeds
from jax2tf.frontend.random_inputs import random_feeds, small_sizes
from jax2tf.frontend.sizes import shape_at

_EXAMPLES_IN_A_PROBE = 4
# A dynamic dimension is probed at this size or more, while no array has more than so many elements.
_LONG, _LARGEST_ARRAY = 1024, 2**23
# A stream has as many steps as read this many weights in all, within these numbers of steps.
_WEIGHTS_READ, _SHORTEST_STREAM, _LONGEST_STREAM = 2e10, 256, 2048
_LONG_LOOP = 1000
_MOST_SIZES_TRIED, _MOST_VALUES_TRIED, _MOST_VALUES_KEPT = 3, 32, 4


class Prober:
    """Makes the probes of one signature from its `typical` samples."""

    def __init__(self, reference: Reference, typical: Samples, weight_count: int) -> None:
        self._steps = int(_WEIGHTS_READ // (weight_count + 1))
        self._reference, self._entry, self._typical = reference, reference.entry, typical
        self._examples = [sample.feeds for sample in typical]
        self.probes: list[Dataset] = []
        # Too unlike real inputs to be held to the budget. They only show which ranges do not hold.
        self.range_probes: list[Dataset] = []
        # Descriptions of the cases that could not be probed.
        self.missed: list[str] = []

    def run(self, *, needs_ranges: bool) -> None:
        entry, thresholds = self._entry, find_thresholds(self._entry)
        for name in (summed := _accumulated_dims(entry)):
            self._probe_longer(name)
        if len(summed) == 1:  # An image of one pixel says nothing.
            self._probe_shortest(summed[0])
        for name in entry.own_inputs.types:
            self._probe_values(name, thresholds[name])
            if needs_ranges:
                self._probe_whole_table(name, thresholds[name])
            self._probe_without_padding(name)
            self._probe_other_than_zeros(name)
        if entry.state.names:
            self._probe_stream()

    def _answers(self, inputs: Sequence[Feeds]) -> list[Sample]:
        return list(run_in_jax(self._reference, "a probe", inputs[:_EXAMPLES_IN_A_PROBE]))

    def _add(self, case: str, samples: Samples) -> None:
        description = f"{self._entry.name} with {case}"
        if samples:
            self.probes.append(
                Dataset(description, samples, samples if self._entry.state.names else ())
            )
        else:
            self.missed.append(description)

    def _resized(self, sizes: Mapping[str, int], first: int = 0) -> Feeds:
        """The examples from `first` on, joined along their dynamic axes and cut to these sizes."""
        feeds = {}
        for name, (spec, _) in self._entry.own_inputs.types.items():
            arrays = [feeds[name] for feeds in self._examples[first:] + self._examples[:first]]
            x, shape = arrays[0], shape_at(spec, sizes)
            for axis, size in enumerate(shape):
                alike = [y for y in arrays if y.shape == x.shape and y.size] or [x]
                # Shifted along the batch, so that a row does not only repeat itself.
                parts = (
                    np.roll(alike[n % len(alike)], n * bool(axis), 0) for n in itertools.count()
                )
                count = max(-(-size // max(x.shape[axis], 1)), 1)
                x = np.concatenate([x, *itertools.islice(parts, 1, count)], axis)
                x = x.take(np.arange(size), axis)
            feeds[name] = x
        return feeds

    def _probe_longer(self, name: str) -> None:
        entry = self._entry
        seen = [entry.sizes_of(feeds) for feeds in self._examples]
        first = max(range(len(seen)), key=lambda place: seen[place][name])
        usual, longest = seen[first], seen[first][name]
        goal, room = max(_LONG, 4 * longest), max(_LARGEST_ARRAY, 2 * largest_array(entry, usual))
        limits = map(int, re.findall(r"\d+", " ".join(entry.signature.constraints)))
        sizes = {*limits, *(x << n for x in (1, longest) for n in range(goal.bit_length()))}
        larger = []
        for size in sorted((x for x in sizes if longest < x <= goal), reverse=True):
            # A smaller batch leaves room for a longer sequence.
            choices = (others | {name: size} for others in (usual, small_sizes(entry) or usual))
            if allowed := list(filter(entry.meets_constraints, choices)):
                larger.append([each for each in allowed if largest_array(entry, each) <= room])
        # JAX may have no answer past a table of positions that no constraint mentions.
        for chosen, *_ in list(filter(None, larger))[:_MOST_SIZES_TRIED]:
            if samples := self._answers([self._resized(chosen, first)]):
                self._add(f"{name}={chosen[name]}", samples)
                return
        if larger:
            self._add(f"{name}>{longest}", [])

    def _probe_shortest(self, name: str) -> None:
        seen = [self._entry.sizes_of(feeds) for feeds in self._examples]
        sizes = seen[0] | {name: (small_sizes(self._entry) or seen[0])[name]}
        if 8 * sizes[name] <= min(x[name] for x in seen) and self._entry.meets_constraints(sizes):
            firsts = range(min(len(seen), _EXAMPLES_IN_A_PROBE))
            if samples := self._answers([self._resized(sizes, first) for first in firsts]):
                self._add(f"{name}={sizes[name]}", samples)

    def _probe_values(self, name: str, thresholds: Thresholds) -> None:
        """Vary an input that holds one number, or one for each row, such as a mode or a length."""
        arrays, dtype = [x[name] for x in self._examples], self._examples[0][name].dtype
        is_whole = not dtypes.is_inexact(dtype)
        if (arrays[0].size > 1 and (arrays[0].ndim > 1 or not is_whole)) or dtype.kind == "c":
            return
        seen = np.concatenate([x.ravel() for x in arrays]).astype(np.float64)
        points = np.array([p for p in thresholds.points if abs(p) < 2**30])
        step = 1 if is_whole else 0.1 * np.maximum(abs(points), 1)
        values = {0, 1} if dtype == dtypes.BOOL else {*points, *(points + step), *(points - step)}
        if is_whole and any(sample.iterations for sample in self._typical):  # It may count a loop.
            values.add(max(4 * seen.max(initial=0), min(self._steps // 10, _LONG_LOOP)))
        low, high = self._entry.ranges.get(name, range_of(dtype))
        values = {round(x) if is_whole else x for x in values if low <= x <= high} - {*seen}
        reached = {branch for sample in self._typical for branch in sample.reached}
        # A value that takes no new branch may still choose in a `where`, or be a longer length.
        may_choose = is_whole and not thresholds.table_lengths
        may_choose &= dtype == dtypes.BOOL or not self._entry.state.names or len({*seen}) == 1
        spare = _MOST_VALUES_KEPT * may_choose
        is_complete = reached.issuperset(self._reference.branches)
        for value in sorted(values, reverse=True)[: spare if is_complete else _MOST_VALUES_TRIED]:
            inputs = self._examples[:_EXAMPLES_IN_A_PROBE]
            samples = self._answers([x | {name: np.full_like(x[name], value)} for x in inputs])
            new = {branch for sample in samples for branch in sample.reached} - reached
            is_plausible = value >= 0 and (len(points) <= _MOST_VALUES_TRIED or value > seen.max())
            if new or (samples and spare and is_plausible):
                reached, spare = reached | new, spare - (not new)
                self._add(f"{name}={value:g}", samples)

    def _probe_whole_table(self, name: str, thresholds: Thresholds) -> None:
        """Spread an input that indexes a table, such as tokens, over all of its rows."""
        lengths = [n for n in thresholds.table_lengths if dims.is_static(n)]
        if lengths and (dtype := self._examples[0][name].dtype).kind in "iu":
            whole = InputRange(0, min(*lengths, range_of(dtype).high + 1) - 1)
            rng, rows = np.random.default_rng(0), self._entry.ranges.get(name, whole)
            inputs = [
                x
                | {
                    name: np.asarray(
                        rows.resample_outside(whole.uniform(rng, x[name].shape, True), rng, True),
                        dtype,
                    )
                }
                for x in self._examples[:_EXAMPLES_IN_A_PROBE]
            ]
            if samples := self._answers(inputs):
                case = f"{self._entry.name} with {name} from all over its table"
                sequence = samples if self._entry.state.names else ()
                self.range_probes.append(Dataset(case, samples, sequence))

    def _probe_without_padding(self, name: str) -> None:
        """If an input is a mask that hides much of each row, fill the rows with their own start."""
        masks = [x[name] for x in self._examples]
        if not masks[0].ndim or not all(x.size and np.isin(x, (0, 1)).all() for x in masks):
            return
        is_prefix = all(x[..., 0].all() and (x[..., :-1] >= x[..., 1:]).all() for x in masks)
        if not is_prefix or max((x != 0).mean(-1).max() for x in masks) > 0.75:
            return

        def filled(x: np.ndarray, mask: np.ndarray) -> np.ndarray:
            if x.shape[: mask.ndim] != mask.shape:
                return x
            places = np.arange(mask.shape[-1]) % (mask != 0).sum(-1, keepdims=True)
            return np.take_along_axis(
                x, places.reshape(*mask.shape, *[1] * (x.ndim - mask.ndim)), mask.ndim - 1
            )

        examples = self._examples[:_EXAMPLES_IN_A_PROBE]
        inputs = [{key: filled(x, feeds[name]) for key, x in feeds.items()} for feeds in examples]
        self._add(f"no padding in {name}", self._answers(inputs))

    def _probe_other_than_zeros(self, name: str) -> None:
        """Give random values to an array that is zero in every example, as a first state is."""
        arrays, entry = [x[name] for x in self._examples], self._entry
        if arrays[0].size > 1 and not any(x.any() for x in arrays):
            is_whole = not dtypes.is_inexact(arrays[0].dtype)
            inputs = [
                x | {name: random_feeds(entry, entry.sizes_of(x), seed, is_whole)[name]}
                for seed, x in enumerate(self._examples[:_EXAMPLES_IN_A_PROBE])
            ]
            self._add(f"random values in {name}", self._answers(inputs))

    def _probe_stream(self) -> None:
        """Make many calls, so that errors can build up in the state. The last ones count."""
        entry, examples = self._entry, self._examples
        steps = min(max(self._steps, _SHORTEST_STREAM), _LONGEST_STREAM)
        is_ordered = any(_is_position([x[name] for x in examples]) for name in examples[0])
        if len(examples) >= _LONGEST_STREAM:
            return
        # A large decoder would only fill its cache again.
        if len(examples) >= steps or (is_ordered and steps < _LONGEST_STREAM):
            self._add(f"a stream of more than {len(examples)} calls", [])
            return
        # In a random order, since a periodic input does not stir up the state's slow modes.
        order = np.random.default_rng(0).integers(len(examples), size=steps)
        inputs = (examples[n % len(examples) if is_ordered else order[n]] for n in range(steps))
        if not self._typical[0].given_by_user:
            sizes = entry.sizes_of(examples[0])
            inputs = (random_feeds(entry, sizes, seed) for seed in range(1, steps + 1))
        calls = list(run_in_jax(self._reference, "a probe", inputs))
        if (window := len(calls) // 8) <= len(examples) // 8:
            self._add(f"a stream of more than {len(examples)} calls", [])
            return
        description = f"{entry.name} with a stream of {len(calls):,} calls"
        earlier = calls[3 * window : 4 * window]
        self.probes.append(Dataset(description, calls[-window:], calls, earlier=earlier))


def _is_position(arrays: Sequence[np.ndarray]) -> bool:
    """Whether an integer input mostly goes up from each call to the next."""
    if len(arrays) < 2 or any(x.size != 1 or x.dtype.kind not in "iu" for x in arrays):
        return False
    return bool(np.mean(np.diff([x.item() for x in arrays]) > 0) >= 0.7)


def _accumulated_dims(entry: Entry) -> list[str]:
    """The dynamic dimensions on whose size values may depend, unlike on a batch's."""
    found: list[Dim] = []
    for equation in compat.equations(entry.jaxpr) if entry.dynamic_dims else ():
        name, params = equation.primitive.name, equation.params
        shapes = [getattr(var.aval, "shape", ()) for var in equation.invars]
        if name.startswith(("reduce_", "cum")):
            axes = [params["axis"]] if "axis" in params else params.get("axes", ())
            found += [shapes[0][axis] for axis in axes]
        elif name == "dot_general":
            found += [shapes[0][axis] for axis in params["dimension_numbers"][0][0]]
        elif name in ("slice", "dynamic_slice", "gather"):  # As of a table of positions.
            ends = params["limit_indices" if name == "slice" else "slice_sizes"]
            found += [end for end, size in zip(ends, shapes[0]) if dims.is_static(size)]
        elif name == "iota":
            found.append(params["shape"][params["dimension"]])
        elif name in ("scatter-add", "fft"):
            found += shapes[-1]
        elif name in ("scan", "dim_as_value"):
            found.append(params["length" if name == "scan" else "dim"])
    return dims.variables(found)
