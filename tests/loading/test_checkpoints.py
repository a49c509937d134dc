"""Models and checkpoints, saved by the real libraries, must load into JAX's own answer."""

import functools
import json
import pickle

import equinox as eqx
import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from flax import nnx, serialization
from flax.training import train_state
from flax.traverse_util import flatten_dict

from jax2tf.errors import InputError
from jax2tf.frontend.specs import parse_inputs
from jax2tf.loading.checkpoints import Checkpoint, read_checkpoint
from jax2tf.loading.models import load_model
from jax2tf.loading.request import Request

pytestmark = pytest.mark.any_jax

X = np.random.default_rng(0).normal(size=(2, 3)).astype(np.float32)


class Net(nn.Module):
    width: int = 4

    def setup(self):
        self.first = nn.Dense(self.width)
        self.norm = nn.BatchNorm()
        self.drop = nn.Dropout(0.5)
        self.last = nn.Dense(2)

    def encode(self, x):
        return self.first(x)

    def __call__(self, x, train=True):
        return self.last(self.drop(self.norm(self.first(x), not train), not train))


class NnxNet(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.List([nnx.Linear(3, 4, rngs=rngs), nnx.Linear(4, 2, rngs=rngs)])
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.drop = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.layers[1](self.drop(self.norm(self.layers[0](x))))


class State(train_state.TrainState):
    batch_stats: dict
    ema_params: dict | None = None


def trained(tree, seed=0):
    """Weights that no initialiser gives, so that a weight left unloaded shows."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: rng.uniform(0.5, 1.5, x.shape).astype(np.float32), tree)


VARIABLES = trained(jax.eval_shape(lambda: Net().init(jax.random.key(0), X, train=False)))


def answer(variables=VARIABLES):
    return Net().apply(variables, X, train=False)


def state_of(params, **fields):
    tx = optax.adam(1e-3)
    stats = VARIABLES["batch_stats"]
    return State.create(apply_fn=Net().apply, params=params, batch_stats=stats, tx=tx, **fields)


def run(found, path=None, *, notes=None, root="", ignore_extra=False, spec="f32[b,3]", **options):
    note = ([] if notes is None else notes).append
    checkpoint = path and Checkpoint(path, key=root, ignore_extra=ignore_extra)
    request = Request("model", parse_inputs({"x": spec}), note, checkpoint, **options)
    model = load_model(found, request)
    return jax.jit(model.fn)(model.params, X)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


def flat(tree, separator):
    state = flatten_dict(serialization.to_state_dict(tree), sep=separator)
    return {name: np.asarray(leaf) for name, leaf in state.items() if leaf is not None}


def save_msgpack(folder, tree):
    (folder / "weights").write_bytes(serialization.to_bytes(tree))
    return folder / "weights"


def save_npz(folder, tree):
    np.savez(folder / "weights.npz", **flat(tree, "/"))
    return folder / "weights.npz"


def save_safetensors(folder, tree):
    safetensors.numpy.save_file(flat(tree, "."), folder / "weights.safetensors")
    return folder / "weights.safetensors"


def save_orbax(folder, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "weights", tree)
    return folder / "weights"


FILES = [save_msgpack, save_npz, save_safetensors]
every_format = pytest.mark.parametrize("save", [*FILES, save_orbax])


@every_format
def test_a_whole_train_state_loads(tmp_path, save):
    notes = []
    assert_close(run(Net, save(tmp_path, state_of(VARIABLES["params"])), notes=notes), answer())
    assert "passing train=False" in notes[0]
    assert "opt_state" in notes[1]


@every_format
def test_bfloat16_keeps_its_values(tmp_path, save):
    narrow = jax.tree.map(lambda x: x.astype(jnp.bfloat16), VARIABLES)
    assert_close(run(Net(), save(tmp_path, narrow)), jax.jit(answer)(narrow))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda v: {"model": v, "config": {"name": "net", "rate": 0.1}},
        lambda v: {"anything": v},
        lambda v: {"params": v, "step": 3},
        lambda v: {"params": {"params": v["params"]}, "batch_stats": v["batch_stats"]},
        lambda v: {**v["params"], "batch_stats": v["batch_stats"]},
        flax.core.freeze,
    ],
)
def test_levels_around_the_weights_are_found(tmp_path, wrap):
    assert_close(run(Net(), save_msgpack(tmp_path, wrap(VARIABLES))), answer())


def test_the_latest_step_of_a_manager_is_used(tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        for step, tree in ((9, trained(VARIABLES, 1)), (10, VARIABLES)):
            items = {"state": ocp.args.StandardSave(tree), "meta": ocp.args.JsonSave({"a": 1})}
            manager.save(step, args=ocp.args.Composite(**items))
    notes = []
    assert_close(run(Net(), tmp_path, notes=notes), answer())
    assert any(note.endswith("10, and passing over 9") for note in notes)
    assert_close(run(Net(), tmp_path / "9"), answer(trained(VARIABLES, 1)))


def test_legacy_steps_and_chunked_arrays(tmp_path, monkeypatch):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 16)
    (tmp_path / "checkpoint_9").write_bytes(serialization.to_bytes(trained(VARIABLES, 1)))
    (tmp_path / "checkpoint_10").write_bytes(serialization.to_bytes(VARIABLES))
    assert b"chunked" in (tmp_path / "checkpoint_10").read_bytes()
    assert_close(run(Net(), tmp_path), answer())


def test_sharded_safetensors(tmp_path):
    files = {}
    for number, (name, array) in enumerate(flat(VARIABLES, ".").items()):
        files[name] = f"model-{number}.safetensors"
        safetensors.numpy.save_file({name: array}, tmp_path / files[name])
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert_close(run(Net(), tmp_path), answer())


def test_params_key_picks_the_average_and_keeps_the_statistics(tmp_path):
    average = trained(VARIABLES["params"], 1)
    path = save_npz(tmp_path, state_of(VARIABLES["params"], ema_params=average))
    assert_close(run(Net(), path), answer())
    assert_close(run(Net(), path, root="ema_params"), answer({**VARIABLES, "params": average}))
    with pytest.raises(InputError, match=r"nothing under 'ema'.*ema_params"):
        run(Net(), path, root="ema")


@pytest.mark.parametrize(
    ("names", "message"),
    [(("model", "target"), "more than once"), (("actor", "critic"), "are under actor/params")],
)
def test_two_copies_are_never_chosen_between(tmp_path, names, message):
    path = save_msgpack(tmp_path, dict(zip(names, (trained(VARIABLES, 1), VARIABLES))))
    with pytest.raises(InputError, match=message):
        run(Net(), path)
    assert_close(run(Net(), path, root=names[1]), answer())


def test_a_mismatch_names_keys_and_shapes(tmp_path):
    params = dict(VARIABLES["params"])
    params["head"] = params.pop("last")
    with pytest.raises(InputError) as raised:
        run(Net(width=5), save_npz(tmp_path, {**VARIABLES, "params": params}))
    missing, rest = str(raised.value).split("extra in the checkpoint")
    assert "params/last/kernel float32[5,2]" in missing
    assert "params/head/kernel float32[4,2]" in rest
    assert "params/first/kernel is float32[3,4], and the model expects float32[3,5]" in rest


def test_absent_statistics_are_not_made_up(tmp_path):
    with pytest.raises(InputError, match=r"(?s)missing.*batch_stats/norm/mean"):
        run(Net(), save_npz(tmp_path, VARIABLES["params"]))


def test_a_replicated_state_is_recognised(tmp_path):
    with pytest.raises(InputError, match="unreplicate"):
        run(Net(), save_npz(tmp_path, jax.tree.map(lambda x: np.stack([x, x]), VARIABLES)))


def test_a_flag_set_in_the_constructor_is_left_alone(tmp_path):
    norm = nn.BatchNorm(use_running_average=True)
    variables = {name: group["norm"] for name, group in trained(VARIABLES).items()}
    variables = jax.tree.map(lambda x: x[:3], variables)
    assert_close(run(norm, save_npz(tmp_path, variables)), norm.apply(variables, X))


def test_a_partial_of_a_class_is_a_factory(tmp_path):
    path = save_npz(tmp_path, {"kernel": X.T, "bias": X[:, 0]})
    assert_close(run(functools.partial(nnx.Linear, 3, 2), path), X @ X.T + X[:, 0])


def test_extra_weights_need_consent(tmp_path):
    params = {**VARIABLES["params"], "aux": {"kernel": X}}
    path = save_npz(tmp_path, {**VARIABLES, "params": params})
    with pytest.raises(InputError, match=r"(?s)aux/kernel.*ignore_extra=True"):
        run(Net(), path)
    assert_close(run(Net(), path, ignore_extra=True), answer())


def test_a_method_needs_only_its_own_weights(tmp_path):
    path = save_npz(tmp_path, VARIABLES)
    assert_close(run(Net, path, method="encode"), Net().apply(VARIABLES, X, method="encode"))
    with pytest.raises(InputError, match=r"no method 'decode'.*encode"):
        run(Net, path, method="decode")


def test_partitioned_weights_and_sown_values(tmp_path):
    class Sharded(nn.Module):
        @nn.compact
        def __call__(self, x):
            self.sow("losses", "size", x.sum())
            init = nn.with_partitioning(nn.initializers.normal(), (None, "model"))
            return nn.Dense(2, kernel_init=init)(x)

    params = trained(Sharded().init(jax.random.key(0), X)["params"])
    expected = Sharded().apply({"params": params}, X)
    assert_close(run(Sharded, save_orbax(tmp_path, params)), expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda: (Net(), VARIABLES),
        lambda: (Net().apply, VARIABLES),
        lambda: (functools.partial(Net().apply, train=False), VARIABLES),
        lambda: Net().bind(VARIABLES),
        lambda: state_of(VARIABLES["params"]),
    ],
)
def test_factories_that_bring_their_weights(make):
    assert_close(run(make), answer())


def test_a_checkpoint_replaces_the_weights_of_a_pair(tmp_path):
    pair = (functools.partial(Net().apply, train=False), trained(VARIABLES, 1))
    assert_close(run(pair, save_npz(tmp_path, VARIABLES)), answer())


@pytest.mark.parametrize(
    "found",
    [
        Net,
        NnxNet,
        lambda: nnx.eval_shape(lambda: NnxNet(nnx.Rngs(0))),
        lambda params, x: x,
        lambda p, x: x,
    ],
)
def test_random_weights_are_not_exported(found):
    with pytest.raises(InputError, match=r"(`|--)params"):
        run(found)


def test_weights_cannot_depend_on_a_dynamic_dimension(tmp_path):
    dense = nn.Dense(2, kernel_init=nn.initializers.zeros)
    with pytest.raises(InputError, match=r"kernel would be float32\[n,2\]"):
        run(dense, save_npz(tmp_path, VARIABLES), spec="f32[b,n]")


@pytest.fixture(scope="module")
def nnx_net():
    net = NnxNet(nnx.Rngs(1))
    nnx.update(net, trained(nnx.state(net, (nnx.Param, nnx.BatchStat))))
    return net


@pytest.mark.parametrize(
    "save",
    [
        lambda folder, net: save_orbax(folder, nnx.state(net)),
        lambda folder, net: save_safetensors(
            folder, nnx.to_pure_dict(nnx.state(net, (nnx.Param, nnx.BatchStat)))
        ),
        lambda folder, net: save_orbax(
            folder,
            {"params": nnx.state(net, nnx.Param), "batch_stats": nnx.state(net, nnx.BatchStat)},
        ),
    ],
)
def test_nnx_loads_in_eval_mode(tmp_path, nnx_net, save):
    reference = nnx.clone(nnx_net)
    reference.eval()
    assert_close(run(NnxNet, save(tmp_path, nnx_net)), reference(X))


def test_a_modules_own_weights_are_used_with_a_note(nnx_net):
    reference, notes = nnx.clone(nnx_net), []
    reference.eval()
    assert_close(run(nnx_net, notes=notes), reference(X))
    assert "training mode (drop, norm)" in notes[0] and "no --params" in notes[1]
    assert_close(run(nnx.split(nnx_net)), reference(X))


def equinox_net(key):
    first, last = jax.random.split(key)
    layers = [eqx.nn.Linear(3, 4, key=first), eqx.nn.Dropout(), eqx.nn.Linear(4, 2, key=last)]
    return eqx.nn.Sequential(layers)


def test_equinox_loads_its_own_files_and_named_ones(tmp_path):
    net, notes = equinox_net(jax.random.key(1)), []
    expected = jax.vmap(eqx.nn.inference_mode(net))(X)
    eqx.tree_serialise_leaves(tmp_path / "net.eqx", net)
    assert_close(run(equinox_net, tmp_path / "net.eqx", notes=notes), expected)
    assert "mapped over the first axis" in notes[-1]

    arrays = jax.tree.leaves_with_path(eqx.filter(net, eqx.is_array))
    np.savez(tmp_path / "net.npz", **{jax.tree_util.keystr(path): x for path, x in arrays})
    assert_close(run(equinox_net, tmp_path / "net.npz", vmap=True), expected)
    with pytest.raises(InputError, match="holds 6 values and the model has 2"):
        run(eqx.nn.Linear(3, 2, key=jax.random.key(0)), tmp_path / "net.eqx")


def test_equinox_with_state(tmp_path):
    def make():
        return eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, axis_name="batch", mode="ema")

    norm, state = make()
    batched = {"in_axes": (0, None), "out_axes": (0, None), "axis_name": "batch"}
    _, state = jax.vmap(norm, **batched)(3 * X + 1, state)
    eqx.tree_serialise_leaves(tmp_path / "norm.eqx", (norm, state))
    expected, _ = jax.vmap(eqx.nn.inference_mode(norm), **batched)(X, state)
    assert_close(run(make, tmp_path / "norm.eqx", vmap=True), expected)


LAYERS = trained([(np.zeros((3, 3)), np.zeros(3))] * 11)


def mlp(layers, x):
    for kernel, bias in layers:
        x = x @ kernel / 3 + bias
    return x


@every_format
def test_a_function_gets_its_lists_back(tmp_path, save):
    assert_close(run(mlp, save(tmp_path, LAYERS)), mlp(LAYERS, X))


@pytest.mark.parametrize(
    ("function", "tree"),
    [
        (lambda p, x: x * p["a"]["w"], {"params": {"a": {"w": X}}}),
        (lambda p, x: x * p["params"]["a"]["w"], {"a": {"w": X}}),
        (lambda p, x: x * p["a/w"], {"a": {"w": X}}),
        (lambda p, x: x * p["net/~/linear"]["w"], {"net/~/linear": {"w": X}}),
        (lambda x, params: x * params["w"], {"w": X}),
        (
            lambda p, x: x * sum(jax.tree.leaves(p)),
            {"state": {"params": {"w": X}, "opt_state": {"mu": X}, "step": 1}},
        ),
    ],
)
def test_a_function_gets_the_layout_that_it_reads(tmp_path, function, tree):
    assert_close(run(function, save_npz(tmp_path, tree), spec="f32[2,3]"), X * X)


def test_an_init_and_apply_pair_is_not_taken_for_weights(tmp_path):
    assert_close(run((print, mlp), save_msgpack(tmp_path, LAYERS)), mlp(LAYERS, X))


def test_a_function_that_fits_no_layout_is_told_the_keys(tmp_path):
    with pytest.raises(InputError, match=r"(?s)KeyError: 'kernel'.*w float32\[2,3\]"):
        run(lambda p, x: x * p["kernel"], save_npz(tmp_path, {"w": X}))


@pytest.mark.parametrize("save", FILES)
@pytest.mark.parametrize("kept", [0, 0.02, 0.5, 0.99])
def test_truncated_files_are_refused(tmp_path, save, kept):
    path = save(tmp_path, VARIABLES)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match=r"truncated|empty"):
        read_checkpoint(path, print)


def test_a_truncated_orbax_folder_is_refused(tmp_path):
    for file in save_orbax(tmp_path, VARIABLES).rglob("d/*"):
        file.write_bytes(file.read_bytes()[:10])
    with pytest.raises(InputError, match="truncated"):
        read_checkpoint(tmp_path / "weights", print)


def test_nothing_is_unpickled(tmp_path):
    class Marker:
        def __reduce__(self):
            return (tmp_path / "unpickled").mkdir, ()

    (tmp_path / "a.msgpack").write_bytes(pickle.dumps(Marker()))
    np.savez(tmp_path / "b.npz", params=Marker())
    np.save(tmp_path / "c.npy", Marker())
    for name in ("a.msgpack", "b.npz", "c.npy"):
        with pytest.raises(InputError, match="pickled"):
            read_checkpoint(tmp_path / name, print)
    assert not (tmp_path / "unpickled").exists()


def test_float8_safetensors_keep_their_values(tmp_path):
    narrow = X.astype(jnp.float8_e4m3fn)
    read = read_checkpoint(save_safetensors(tmp_path, {"w": narrow}), [].append)["w"]
    assert read.dtype == narrow.dtype and read.tobytes() == narrow.tobytes()


def test_a_big_endian_npz_with_a_capital_extension(tmp_path):
    path = save_npz(tmp_path, jax.tree.map(lambda x: x.astype(">f4"), VARIABLES))
    assert_close(run(Net(), path.rename(tmp_path / "WEIGHTS.NPZ")), answer())


def test_safetensors_that_start_like_a_zip_file(tmp_path):
    path = save_safetensors(tmp_path, VARIABLES)
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = data[8:end].ljust(int.from_bytes(b"PK", "little"))
    path.write_bytes(b"PK".ljust(8, b"\0") + header + data[end:])
    assert_close(run(Net(), path), answer())


def test_an_orbax_folder_with_only_its_aggregate_file(tmp_path):
    (tmp_path / "checkpoint").write_bytes(serialization.to_bytes(VARIABLES))
    assert_close(run(Net(), tmp_path), answer())


def test_a_best_step_that_is_passed_over_is_named(tmp_path):
    options = ocp.CheckpointManagerOptions(best_fn=lambda metrics: metrics["score"])
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        for step, score in ((17, 0.9), (28, 0.1)):
            saved = ocp.args.StandardSave(trained(VARIABLES, step))
            manager.save(step, args=saved, metrics={"score": score})
    notes = []
    assert_close(run(Net(), tmp_path, notes=notes), answer(trained(VARIABLES, 28)))
    assert "17" in " ".join(notes).replace(str(tmp_path), "")
