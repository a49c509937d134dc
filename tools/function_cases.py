"""A call of each public function of JAX's array modules, for tools/functions.py.

A call is a lambda of the function and of inputs, which it picks from `INPUTS` by their names.
"""

import importlib
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Call = Callable[..., Any]
Random = np.random.Generator


class Input(NamedTuple):
    dtype: str
    # "b" is dynamic wherever JAX can trace the call so.
    shape: tuple[int | str, ...]
    draw: Callable[[Random, tuple[int, ...]], np.ndarray]


def _reals(rng: Random, shape: tuple[int, ...]) -> np.ndarray:
    """Every third is whole or a half, so that there are ties, zeros and cases of rounding."""
    x = rng.normal(0, 4, shape)
    return np.where(rng.random(shape) < 1 / 3, np.round(x * 2) / 2, x)


def _with(*odd: float) -> Callable[[Random, tuple[int, ...]], np.ndarray]:
    return lambda rng, shape: np.where(
        rng.random(shape) < 0.3, rng.choice(odd, shape), _reals(rng, shape)
    )


_ROWS = ("b", 6)
INPUTS = {
    **dict.fromkeys("xy", Input("float32", _ROWS, _reals)),
    **dict.fromkeys("vw", Input("float32", ("b",), _reals)),
    **dict.fromkeys("uq", Input("float32", _ROWS, lambda rng, s: rng.uniform(0.01, 0.99, s))),
    **dict.fromkeys("pa", Input("float32", _ROWS, lambda rng, s: rng.lognormal(0.7, 0.9, s))),
    **dict.fromkeys("ij", Input("int32", _ROWS, lambda rng, s: rng.integers(-300, 300, s))),
    **dict.fromkeys("kn", Input("int32", _ROWS, lambda rng, s: rng.integers(0, 6, s))),
    **dict.fromkeys("ts", Input("int32", ("b",), lambda rng, s: rng.integers(0, 6, s))),
    **dict.fromkeys("AB", Input("float32", (4, 4), lambda rng, s: rng.normal(0, 2, s))),
    "c": Input("float32", (4,), lambda rng, s: rng.normal(0, 3, s)),
    "tall": Input("float32", (6, 4), lambda rng, s: rng.normal(0, 2, s)),
    "gaps": Input("float32", _ROWS, _with(np.nan)),
    "odd": Input("float32", _ROWS, _with(np.nan, np.inf, -np.inf)),
    "image": Input("float32", ("b", 8, 10, 3), lambda rng, s: rng.integers(0, 256, s)),
    "sound": Input("float32", ("b", 64), lambda rng, s: rng.normal(0, 300, s)),
    "seed": Input("int32", (), lambda rng, s: rng.integers(0, 2**31, s)),
}
EDGES = np.float32([-6, -2.5, -1, 0, 0.5, 3, 7])

# By a function's full name: its call, or why it has none.
CALLS: dict[str, Call] = {}
LEFT_OUT: dict[str, str] = {}


def modules() -> list[str]:
    scipy = (each.name for each in pkgutil.walk_packages(jax.scipy.__path__, "jax.scipy."))
    others = "numpy numpy.linalg numpy.fft nn nn.initializers image random"
    return [*(f"jax.{name}" for name in others.split()), *scipy]


def public_functions() -> dict[str, Any]:
    """By full name, in this version of JAX. A class counts if it has a call."""
    found = {}
    for module in modules():
        for name, value in sorted(vars(importlib.import_module(module)).items()):
            full = f"{module}.{name}"
            if name[0] != "_" and callable(value) and (full in CALLS or not inspect.isclass(value)):
                found[full] = value
    return found


def inputs_of(call: Call) -> list[str]:
    return list(inspect.signature(call).parameters)[1:]


def _add(module: str, calls: dict[str, Call | str]) -> None:
    """Each key lists names. A string is the reason for leaving them out."""
    for names, call in calls.items():
        for name in (f"jax.{module}.{name}" for name in names.split()):
            assert name not in CALLS and name not in LEFT_OUT, name
            if isinstance(call, str):
                LEFT_OUT[name] = call
            else:
                CALLS[name] = call


def _definite(a: Any) -> Any:
    return a @ a.T + jnp.eye(len(a))


def _regular(a: Any) -> Any:
    """Far from singular, and still in need of pivoting."""
    return a + (2 + abs(a).sum() / len(a)) * jnp.eye(len(a))[::-1]


def _sorted_parts(values: Any) -> Any:
    return jnp.sort(values.real), jnp.sort(values.imag)


def _up_to_sign(results: Any) -> Any:
    return [abs(x) for x in results]


def _similar(form: Any, basis: Any) -> Any:
    return basis @ form @ basis.conj().T, jnp.tril(form, -2)


_NO_ARRAYS = "it computes no array"
_ON_THE_HOST = "it works on Python's objects or on files, which `jax.jit` cannot trace"

_add(
    "numpy",
    {
        """abs absolute arcsinh arctan around array asarray asinh atan atleast_1d atleast_2d
        atleast_3d cbrt ceil copy cos cosh deg2rad degrees exp exp2 expm1 fabs floor frexp i0 modf
        negative positive rad2deg radians reciprocal rint sign signbit sin sinc sinh spacing square
        tan tanh trunc fix iscomplex isreal ones_like zeros_like empty_like ravel transpose
        matrix_transpose flip fliplr flipud rot90 tril triu diagonal trace diff ediff1d gradient
        unwrap trapezoid argsort sort corrcoef cov diag""": lambda f, x: f(x),
        "acos arccos arcsin arctanh asin atanh": lambda f, u: f(2 * u - 1),
        "acosh arccosh": lambda f, p: f(1 + p),
        "log log10 log1p log2 sqrt": lambda f, p: f(p),
        "round": lambda f, x: (f(x), f(x, 1)),
        "isfinite isinf isnan isneginf isposinf nan_to_num": lambda f, odd: f(odd),
        "angle conj conjugate imag real sort_complex": lambda f, x, y: f(lax.complex(x, y)),
        """add subtract multiply maximum minimum equal not_equal greater greater_equal less
        less_equal floor_divide mod remainder fmod divmod divide true_divide""": (
            lambda f, x, y, i, j: (f(x, y), f(i, j))
        ),
        """arctan2 atan2 copysign heaviside hypot logaddexp logaddexp2 nextafter isclose allclose
        array_equal array_equiv append inner vdot vecdot kron""": lambda f, x, y: f(x, y),
        "fmax fmin": lambda f, gaps, y: f(gaps, y),
        "float_power pow power": lambda f, p, x, k, n: (f(p, x), f(x, k), f(k, n)),
        "ldexp": lambda f, x, i: f(x, i // 10),
        "bitwise_and bitwise_or bitwise_xor gcd lcm": lambda f, i, j: f(i, j),
        "bitwise_count bitwise_invert bitwise_not invert": lambda f, i: f(i),
        "bitwise_left_shift bitwise_right_shift left_shift right_shift": lambda f, i, k: f(i, k),
        "logical_and logical_or logical_xor": lambda f, x, k: f(x > 0, k),
        "logical_not": lambda f, k: f(k),
        "all any count_nonzero": lambda f, k: (f(k, axis=1), f(k)),
        """amax amin argmax argmin max min minmax mean median prod ptp std sum var cumprod cumsum
        cumulative_prod cumulative_sum""": lambda f, x, k: (f(x, axis=0), f(k, axis=1)),
        """nanargmax nanargmin nancumprod nancumsum nanmax nanmean nanmedian nanmin nanprod nanstd
        nansum nanvar""": lambda f, gaps: f(gaps, axis=1),
        "average": lambda f, x, p: f(x, 0, p),
        "percentile": lambda f, x: f(x, jnp.array([5, 50, 90]), axis=1),
        "quantile": lambda f, x, u: f(x, u[0], axis=1),
        "nanpercentile": lambda f, gaps: f(gaps, 30, axis=1),
        "nanquantile": lambda f, gaps, u: f(gaps, u[0], axis=1),
        "apply_along_axis": lambda f, x: f(jnp.cumsum, 1, x),
        "apply_over_axes": lambda f, image: f(jnp.sum, image, (1, 2)),
        "arange": lambda f, v: v + f(v.shape[0]) + f(1, 2, 0.25).sum(),
        "argpartition partition": lambda f, p: f(p, 2),
        "top_k": lambda f, x: f(x, 3),
        "lexsort": lambda f, k, x: f((x, k)),
        "argwhere flatnonzero nonzero": lambda f, k: f(k > 2, size=30),
        "unique unique_all unique_counts unique_inverse unique_values": lambda f, x, k: (
            f(jnp.round(x), size=20),
            f(k, size=8),
        ),
        "intersect1d setdiff1d setxor1d union1d": lambda f, t, s: f(t, s, size=6),
        "isin": lambda f, k, t: f(k, t),
        "compress extract": lambda f, v, w: f(v > 0, w, size=4),
        "bincount": lambda f, t, v: (f(t, length=6), f(t, v, length=6)),
        "searchsorted": lambda f, x, y: [
            f(jnp.sort(y[0]), x, side, method=method)
            for side, method in (("left", "scan"), ("right", "sort"), ("right", "compare_all"))
        ],
        "digitize": lambda f, x: f(x, EDGES),
        "interp": lambda f, x: f(x, EDGES, EDGES**2),
        "histogram": lambda f, x, p: (f(x, EDGES), f(p, 5, weights=x)),
        "histogram_bin_edges": lambda f, x: f(x, 5),
        "histogram2d": lambda f, v, w: f(v, w, [EDGES, EDGES]),
        "histogramdd": lambda f, x: f(x[:, :2], [EDGES, EDGES]),
        "array_split": lambda f, x: f(x, 4, axis=1),
        "split": lambda f, x: f(x, [1, 4], axis=1),
        "hsplit": lambda f, x: f(x, 3),
        "vsplit": lambda f, x: f(x.T, 2),
        "dsplit": lambda f, image: f(image, 2),
        "unstack": lambda f, x: f(x, axis=1),
        "astype": lambda f, x, i: (f(x, "int32"), f(i, "uint8"), f(x, "float16"), f(x, bool)),
        "bartlett blackman hamming hanning": lambda f, x: x * f(6),
        "kaiser": lambda f, x: x * f(6, 5.0),
        "block": lambda f, x, y: f([[x, y], [y, x]]),
        "broadcast_arrays": lambda f, x, v: f(x.T, v),
        "broadcast_to": lambda f, x: f(x, (2, *x.shape)),
        "choose": lambda f, k, x, y: f(k, [x, y, -x], mode="wrap"),
        "clip": lambda f, x, p: f(x, -2, p),
        "column_stack concat concatenate dstack hstack stack vstack": lambda f, x, y: f([x, y]),
        "convolve correlate": lambda f, x, c: [f(x.ravel(), c, m) for m in ("full", "same")],
        "cross": lambda f, x, y: f(x[:, :3], y[:, 3:]),
        "delete": lambda f, x: f(x, np.array([1, 4]), axis=1),
        "insert": lambda f, x, v, t: f(x, t[0], v, axis=1),
        "diag_indices tril_indices triu_indices": lambda f, A: A[f(4)],
        "diag_indices_from tril_indices_from triu_indices_from": lambda f, A: A[f(A)],
        "mask_indices": lambda f, A: A[f(4, jnp.triu, size=10)],
        "diagflat": lambda f, v: f(v, 1),
        "dot matmul": lambda f, x, y, i, j: (f(x, y.T), f(i.T, j)),
        "tensordot": lambda f, x, y: f(x, y, (0, 0)),
        "einsum": lambda f, x, y, A: (f("bi,bj,ck->ijk", x, y, x), f("ii->i", A)),
        "matvec": lambda f, x, v: f(x.T, v),
        "vecmat": lambda f, v, x: f(v, x),
        "outer meshgrid": lambda f, v, c: f(v, c),
        "ix_": lambda f, x, t, s: x[f(t, s)],
        "empty ones zeros": lambda f, x: x + f(x.shape),
        "eye identity tri": lambda f, x: f(x.shape[0]) @ x,
        "expand_dims": lambda f, x: f(x, 1),
        "squeeze": lambda f, x: f(x[:, :1], 1),
        "fill_diagonal": lambda f, A, c: f(A, c, inplace=False),
        "fromfunction": lambda f, A: f(lambda i, j: A[i, j] * i, (4, 3), dtype=int),
        "frompyfunc": lambda f, x: f(lambda a, b: a / 2 + b, 2, 1).accumulate(x, axis=1),
        "vectorize": lambda f, x: f(jnp.cumsum, signature="(n)->(n)")(x),
        "full": lambda f, x: f(x.shape, x[0, 0]),
        "full_like": lambda f, x: f(x, x[0, 0]),
        "geomspace": lambda f, p, a: f(p, a, 5),
        "linspace logspace": lambda f, x, y: f(x, y, 5),
        "indices": lambda f, i: f(i.shape) + i,
        "moveaxis swapaxes": lambda f, image: f(image, 1, 3),
        "permute_dims": lambda f, image: f(image, (3, 0, 2, 1)),
        "rollaxis": lambda f, image: f(image, 2),
        "packbits": lambda f, x: f(x > 0, axis=1),
        "unpackbits": lambda f, i: f(i.astype("uint8"), axis=1),
        "pad": lambda f, x: [
            f(x, ((0, 0), (2, 3)), mode)
            for mode in ("constant", "edge", "reflect", "wrap", "symmetric", "linear_ramp", "mean")
        ],
        "piecewise": lambda f, x: f(x, [x < -1, x > 2], [jnp.sin, jnp.square, 1]),
        "select": lambda f, x, y: f([x < -1, y > 2], [x, y], 7),
        "where": lambda f, x, y: f(x > y, x, -y),
        "place": lambda f, x, c: f(x, x > 0, c, inplace=False),
        "put": lambda f, x, c, t: f(x, t[0] + jnp.arange(4), c, mode="wrap", inplace=False),
        "put_along_axis": lambda f, x, t, v: f(x, t[:, None], v[:, None], 1, inplace=False),
        "take": lambda f, x, i: (f(x, i // 40, axis=1), f(x, i, mode="clip")),
        "take_along_axis": lambda f, x, k: f(x, k, 1),
        "poly polyder polyint": lambda f, c: f(c),
        "polyadd polysub polymul polydiv": lambda f, p, c: f(p[0], c),
        "polyfit": lambda f, x: f(jnp.arange(6.0), x[0], 2),
        "polyval": lambda f, c, x: f(c, x),
        "roots": lambda f, c: _sorted_parts(f(c, strip_zeros=False)),
        "vander": lambda f, v: f(v, 4),
        "ravel_multi_index": lambda f, k, n: f((k, n), (5, 6), mode="clip"),
        "unravel_index": lambda f, i: f(i, (7, 6, 5)),
        "repeat": lambda f, x, k: (f(x, 2, 1), f(x[0], k[0], total_repeat_length=14)),
        "reshape": lambda f, x: f(x, (3, -1), order="F"),
        "resize": lambda f, x: f(x, (5, 11)),
        "roll": lambda f, x, t: (f(x, 2, 0), f(x, t[0], 1)),
        "tile": lambda f, x: f(x, (2, 1, 3)),
        """array_repr array_str broadcast_shapes can_cast einsum_path get_printoptions iscomplexobj
        isdtype isrealobj isscalar issubdtype iterable ndim printoptions promote_types result_type
        set_printoptions shape size""": _NO_ARRAYS,
        "from_dlpack frombuffer fromfile fromiter fromstring load save savez": _ON_THE_HOST,
        "trim_zeros": "the shape of its result depends on the values, which `jax.jit` refuses",
    },
)
_add(
    "numpy.linalg",
    {
        "cholesky": lambda f, A: f(_definite(A)),
        "cond det inv slogdet": lambda f, A: f(_regular(A)),
        "cross": lambda f, x, y: f(x[:, :3], y[:, 3:]),
        "diagonal matrix_norm matrix_transpose trace vector_norm": lambda f, x: f(x),
        "norm": lambda f, x, A: (f(x, axis=1), f(x, 1), f(A, 2)),
        "eig": lambda f, A: (lambda w, v: (v * w) @ jnp.linalg.inv(v))(*f(A)).real,
        "eigvals": lambda f, A: _sorted_parts(f(A)),
        "eigh": lambda f, A: _up_to_sign(f(A + A.T)),
        "eigvalsh": lambda f, A: f(A + A.T),
        "lstsq": lambda f, tall, x: f(tall, x[0]),
        "matmul": lambda f, x, y: f(x, y.T),
        "matrix_power": lambda f, A: (f(A, 5), f(_regular(A), -2)),
        "matrix_rank": lambda f, tall: f(tall.at[:, 0].set(0)),
        "multi_dot": lambda f, x, tall, A: f([x, tall, A]),
        "outer": lambda f, v, c: f(v, c),
        "pinv qr svdvals": lambda f, tall: f(tall),
        "solve": lambda f, A, x: f(_regular(A), x[:, :4].T),
        "svd": lambda f, tall: _up_to_sign(f(tall, full_matrices=False)),
        "tensordot vecdot": lambda f, x, y: f(x, y),
        "tensorinv": lambda f, A: f(_regular(A).reshape(2, 2, 4)),
        "tensorsolve": lambda f, A, c: f(_regular(A).reshape(4, 2, 2), c),
    },
)
_add(
    "numpy.fft",
    {
        "fft ifft rfft ihfft irfft hfft fftshift ifftshift": lambda f, sound: f(sound),
        "fft2 ifft2 rfft2 irfft2 fftn ifftn rfftn irfftn": lambda f, image: f(image, axes=(1, 2)),
        "fftfreq rfftfreq": lambda f, c: c[0] * f(10, 0.1),
    },
)
_add(
    "nn",
    {
        """celu elu gelu glu hard_sigmoid hard_silu hard_swish hard_tanh identity leaky_relu
        log_sigmoid mish relu relu6 selu sigmoid silu soft_sign softplus sparse_plus sparse_sigmoid
        squareplus standardize swish tanh""": lambda f, x: f(3 * x),
        "log1mexp": lambda f, p: f(p),
        "log_softmax logmeanexp logsumexp softmax": lambda f, x, y: (
            f(9 * x, axis=1),
            f(x, axis=1, where=y > 0),
        ),
        "one_hot": lambda f, k: f(k - 1, 4),
        "dot_product_attention": lambda f, image: f(
            image / 99, image[:, :, :5] / 99, image[:, :, 5:], is_causal=True
        ),
        "scaled_dot_general": lambda f, x, y: f(x, y, (((1,), (1,)), ((), ()))),
        "scaled_matmul": lambda f, x, y, p, a: f(x[None], y[None], p[None, :, :2], a[None, :, :2]),
        "get_scaled_dot_general_config": _NO_ARRAYS,
    },
)
_add(
    "nn.initializers",
    {
        """glorot_normal glorot_uniform he_normal he_uniform kaiming_normal kaiming_uniform
        lecun_normal lecun_uniform normal orthogonal truncated_normal uniform xavier_normal
        xavier_uniform""": lambda f, seed: f()(jax.random.key(seed), (4, 6)),
        "delta_orthogonal": lambda f, seed: f()(jax.random.key(seed), (3, 4, 4)),
        "constant": lambda f, seed, c: f(c)(jax.random.key(seed), (3, 4)),
        "ones zeros": lambda f, seed, c: c + f(jax.random.key(seed), (4,)),
        "variance_scaling": lambda f, seed: f(2, "fan_in", "normal")(jax.random.key(seed), (4, 6)),
    },
)
_add(
    "image",
    {
        "resize": lambda f, image: [
            f(image, (image.shape[0], 5, 16, 3), method)
            for method in ("nearest", "linear", "cubic", "lanczos3")
        ],
        "scale_and_translate": lambda f, image, u, c: f(
            image, (image.shape[0], 6, 9, 3), (1, 2), u[0, :2] + 0.5, c[:2], "cubic"
        ),
    },
)

_key = jax.random.key
_add(
    "random",
    {
        "PRNGKey key": lambda f, seed: f(seed),
        "clone key_data split": lambda f, seed: f(_key(seed)),
        "fold_in": lambda f, seed, t: f(_key(seed), t[0]),
        "wrap_key_data": lambda f, i: jax.random.bits(f(i[0, :2].astype("uint32")), (3,)),
        """bits cauchy exponential gumbel laplace logistic lognormal maxwell normal rademacher
        uniform""": lambda f, seed, x: (f(_key(seed), shape=x.shape), x),
        "ball orthogonal": lambda f, seed: f(_key(seed), 3, shape=(2,)),
        "bernoulli geometric": lambda f, seed, u: f(_key(seed), u),
        "beta f": lambda f, seed, p, a: f(_key(seed), p, a),
        "binomial": lambda f, seed, i, u: f(_key(seed), abs(i), u),
        "categorical": lambda f, seed, x: (
            f(_key(seed), x),
            f(_key(seed), x[0], shape=(3,), replace=False),
        ),
        "chisquare dirichlet gamma loggamma pareto rayleigh wald": lambda f, seed, p: f(
            _key(seed), p
        ),
        "t": lambda f, seed, p: f(_key(seed), p, p.shape),
        "poisson": lambda f, seed, p: f(_key(seed), 4 * p),
        "choice": lambda f, seed, x, u: [
            f(_key(seed), x[0], (4,), replace, odds)
            for replace in (True, False)
            for odds in (None, u[0] / u[0].sum())
        ],
        "double_sided_maxwell": lambda f, seed, c: f(_key(seed), c[0], c[1], (5,)),
        "generalized_normal": lambda f, seed, p: f(_key(seed), p[0, 0], (5,)),
        "multinomial": lambda f, seed, u: f(_key(seed), 20, u / u.sum(1, keepdims=True)),
        "multivariate_normal": lambda f, seed, c, A: f(_key(seed), c, _definite(A), (3,)),
        "permutation": lambda f, seed, x: f(_key(seed), x, 1, independent=True),
        "randint": lambda f, seed, i: f(_key(seed), i.shape, i, 1000),
        "triangular": lambda f, seed, x, p, a: f(_key(seed), x - p, x, x + a),
        "truncated_normal": lambda f, seed, u, p: f(_key(seed), -u, p),
        "weibull_min": lambda f, seed, p, a: f(_key(seed), p, a, p.shape),
        "Key key_dtype key_impl": _NO_ARRAYS,
    },
)

_add("scipy.cluster.vq", {"vq": lambda f, x, tall: f(x, tall.T)})
_add(
    "scipy.fft",
    {
        "dct idct": lambda f, sound: f(sound, norm="ortho"),
        "dctn idctn": lambda f, image: f(image, axes=(1, 2)),
    },
)
_add("scipy.integrate", {"trapezoid": lambda f, x, p: f(x, jnp.cumsum(p, 1))})
_add(
    "scipy.interpolate",
    {"RegularGridInterpolator": lambda f, A, x: f((EDGES[::2], EDGES[::2]), A)(x[:, :2])},
)
_add(
    "scipy.linalg",
    {
        "block_diag": lambda f, x, A: f(x, A),
        "cho_factor": lambda f, A: jnp.triu(f(_definite(A))[0]),
        "cho_solve": lambda f, A, c: f(jax.scipy.linalg.cho_factor(_definite(A)), c),
        "cholesky": lambda f, A: f(_definite(A)),
        "circulant companion fiedler fiedler_companion hankel toeplitz": lambda f, c: f(c),
        "convolution_matrix": lambda f, c: f(c, 5),
        "det inv lu lu_factor": lambda f, A: f(_regular(A)),
        "dft hadamard helmert hilbert invhilbert invpascal pascal": lambda f, c: f(4) @ c,
        "eigh": lambda f, A: _up_to_sign(f(A + A.T)),
        "eigh_tridiagonal": lambda f, c, A: f(c, A[0, :3], eigvals_only=True),
        "expm": lambda f, A: f(A),
        "expm_frechet": lambda f, A, B: f(A, B),
        "funm": lambda f, A: f(A, jnp.sin).real,
        "hessenberg": lambda f, A: f(A, calc_q=True),
        "leslie": lambda f, c: f(c, c[1:]),
        "lu_solve": lambda f, A, c: f(jax.scipy.linalg.lu_factor(_regular(A)), c),
        "polar": lambda f, A: f(_regular(A)),
        "qr": lambda f, tall: f(tall, pivoting=True),
        "qr_multiply": lambda f, tall, x: f(tall, x[0]),
        "rsf2csf": lambda f, A: _similar(*f(*jax.scipy.linalg.schur(A)))[0].real,
        "schur": lambda f, A: _similar(*f(A)),
        "solve": lambda f, A, c: (f(_regular(A), c), f(_definite(A), c, assume_a="pos")),
        "solve_sylvester": lambda f, A, B: f(_definite(A), _definite(B), A),
        "solve_triangular": lambda f, A, x: f(_definite(A), x[:, :4].T),
        "sqrtm": lambda f, A: f(_definite(A)).real,
        "svd": lambda f, tall: _up_to_sign(f(tall, full_matrices=False)),
    },
)
_add(
    "scipy.ndimage",
    {
        "map_coordinates": lambda f, tall, x, y: [
            f(tall, [x, y], order, mode)
            for order, mode in ((0, "wrap"), (1, "constant"), (1, "mirror"))
        ]
    },
)
_add(
    "scipy.optimize",
    {"minimize": lambda f, c: f(lambda z: ((z - c) ** 2).sum(), jnp.ones(4), method="BFGS").x},
)
_add(
    "scipy.signal",
    {
        "convolve convolve2d correlate correlate2d fftconvolve": lambda f, tall, A: [
            f(tall, A[:3, :2], mode) for mode in ("full", "same", "valid")
        ],
        "csd": lambda f, sound: f(sound, sound[:, ::-1], nperseg=16),
        "detrend": lambda f, sound: f(sound),
        "istft": lambda f, sound: f(jax.scipy.signal.stft(sound, nperseg=16)[2]),
        "stft welch": lambda f, sound: f(sound, nperseg=16),
    },
)
_add("scipy.sparse.linalg", {"bicgstab cg gmres": lambda f, A, c: f(_definite(A), c)[0]})
_add(
    "scipy.spatial.transform",
    {
        "Rotation": lambda f, x, y: (
            (turn := f.from_rotvec(x[:, :3]) * f.from_euler("xyz", y[:, :3])).apply(x[:, 3:]),
            f.from_matrix(turn.as_matrix()).inv().as_rotvec(),
            turn.as_euler("zyx"),
        ),
        "Slerp": lambda f, A, u: f.init(
            jnp.arange(4.0), jax.scipy.spatial.transform.Rotation.from_quat(A)
        )(3 * u[0]).as_matrix(),
    },
)
_add(
    "scipy.special",
    {
        "bernoulli": lambda f, x: x * f(5),
        "beta betaln gammainc gammaincc kl_div rel_entr poch xlog1py xlogy": lambda f, p, a: f(
            p, a
        ),
        "betainc": lambda f, p, a, u: f(p, a, u),
        "boxcox boxcox1p": lambda f, p, x: f(p, x / 4),
        "comb": lambda f, k, n: f(3 * k, n),
        """dawsn digamma erf erfc erfcx expit fresnel gamma gammaln gammasgn i0 i0e i1 i1e log_ndtr
        log_softmax logsumexp ndtr sici softmax""": lambda f, x: f(x),
        "entr exp1 expi loggamma spence": lambda f, p: f(p),
        "erfcinv erfinv logit ndtri": lambda f, u: f(u),
        "expn polygamma": lambda f, k, p: f(k, p),
        "iv jn kn yn": lambda f, p: f(2, p),
        "factorial": lambda f, k: f(2 * k),
        "gammainccinv gammaincinv": lambda f, p, u: f(p, u),
        "hyp1f1": lambda f, p, a, u: f(p, a, 3 * u),
        "hyp2f1": lambda f, u, q, p: f(u, q, 1 + p, u * q),
        "multigammaln": lambda f, p: f(1 + p, 3),
        "ndtri_exp": lambda f, p: f(-p),
        "owens_t": lambda f, x, y: f(x / 4, y),
        "sph_harm_y": lambda f, t, s, v, w: f(t, jnp.minimum(t, s), v, w, n_max=5),
        "bessel_jn": lambda f, p: f(1 + p, v=3, n_iter=20),
        "wofz": lambda f, x, p: f(lax.complex(x, p)),
        "zeta": lambda f, p, a: f(1 + p, a),
    },
)
_add(
    "scipy.stats",
    {
        "gaussian_kde": lambda f, tall, x: f(tall.T[:2]).logpdf(x.T[:2]),
        "mode rankdata": lambda f, k: f(k, axis=1),
        "sem": lambda f, x: f(x),
    },
)

_OF_A_VALUE = "cdf logcdf logpdf logsf pdf sf"
_ANYWHERE: dict[str, Call | str] = {
    _OF_A_VALUE: lambda f, x, y, p: f(x, y / 4, 1 + p),
    "isf ppf": lambda f, u, y, p: f(u, y, p),
}
_WITH_A_SHAPE: dict[str, Call | str] = {
    _OF_A_VALUE: lambda f, x, p: f(x + 3, p),
    "ppf": lambda f, u, p: f(u, p),
}
_DISTRIBUTIONS: dict[str, dict[str, Call | str]] = {
    "cauchy expon gumbel_l gumbel_r laplace logistic norm uniform": _ANYWHERE,
    "chi2 gamma gennorm pareto t vonmises": _WITH_A_SHAPE,
    "bernoulli geom": {
        "cdf logpmf pmf": lambda f, k, u: f(k // 2, u),
        "ppf": lambda f, u, q: f(u, q),
    },
    "beta": {_OF_A_VALUE: lambda f, u, p, a: f(u, p, a)},
    "betabinom": {"logpmf pmf": lambda f, k, n, p, a: f(k, 3 * n, p, a)},
    "binom nbinom": {"logpmf pmf": lambda f, k, n, u: f(k, 3 * n + 1, u)},
    "dirichlet": {"logpdf pdf": lambda f, u, p: f((u / u.sum(1, keepdims=True)).T, p[0])},
    "multinomial": {"logpmf pmf": lambda f, k, u: f(k[0], k[0].sum(), u[0] / u[0].sum())},
    "multivariate_normal": {"logpdf pdf": lambda f, x, c, A: f(x[:, :4], c, _definite(A))},
    "poisson": {"cdf logpmf pmf": lambda f, k, p: f(k, p), "entropy": lambda f, p: f(p)},
    "truncnorm": {_OF_A_VALUE: lambda f, x, p, a: f(x / 2, -p, a)},
    "wrapcauchy": {"logpdf pdf": lambda f, p, u: f(p, u)},
}
for _names, _calls in _DISTRIBUTIONS.items():
    for _name in _names.split():
        _add(f"scipy.stats.{_name}", _calls)
