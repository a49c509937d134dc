"""Pieces of the code that loads a model. What came from a user stays text in each language."""

import functools
import re
import struct
import urllib.parse
from collections.abc import Iterable, Iterator

from jax2tf.backends.common.reader import Port, Usage

CPP_TYPES = {"float32": "float", "float64": "double", "bool": "bool"}
CPP_TYPES |= {f"{u}int{n}": f"{u}int{n}_t" for u in ("", "u") for n in (8, 16, 32, 64)}
JAVASCRIPT_ARRAYS = {name: f"{name.title()}Array" for name in CPP_TYPES} | {
    "bool": "Uint8Array",
    "int64": "BigInt64Array",
    "uint64": "BigUint64Array",
}
KOTLIN_ZEROS = "    fun zeros(n: Int) = ByteBuffer.allocateDirect(n).order(ByteOrder.nativeOrder())"


def _literal(text: object, special: str, escape: str) -> str:
    def spelt(character: str) -> str:
        if character.isprintable():
            return "\\" * (character in special) + character
        if escape == "octal":
            return "".join(f"\\{x:03o}" for x in character.encode(errors="surrogateescape"))
        if escape == "python":
            return character.encode("unicode_escape").decode()
        units = struct.iter_unpack("<H", character.encode("utf-16-le", "surrogatepass"))
        return "".join(f"\\u{unit:04x}" for (unit,) in units)

    return f'"{"".join(map(spelt, str(text)))}"'


# String literals.
python = functools.partial(_literal, special='"\\', escape="python")
javascript = functools.partial(_literal, special='"\\', escape="utf-16")
kotlin = functools.partial(_literal, special='"\\$', escape="utf-16")
cpp = functools.partial(_literal, special='"\\?', escape="octal")


def url(path: str) -> str:
    """A relative path as JavaScript's literal of its URL."""
    return javascript(urllib.parse.quote(path, errors="surrogateescape"))


def sizes(port: Port) -> str:
    """An input's sizes, with commas."""
    return ", ".join(map(str, port.example_shape))


def remark(port: Port) -> str:
    """A comment's text: the port's spec, and what its integers stand for."""
    spec = re.sub(r"[^\w ,()\[\]*+^?.-]", "_", str(port))
    return spec + f"; n stands for {formula(port.scale, port.zero_point)}" * bool(port.scale)


def formula(scale: float, zero_point: int) -> str:
    return f"(n {'+' if zero_point < 0 else '-'} {abs(zero_point)}) * {scale:.9g}"


def output_remarks(usage: Usage) -> Iterator[tuple[str, Port, str]]:
    """Each output's name, port and comment."""
    for name, port in usage.outputs.items():
        is_state = (
            name.startswith(("new_", "kv_cache_")) and name.removeprefix("new_") in usage.inputs
        )
        yield name, port, remark(port) + "; state, for the next call" * is_state


def python_call(usage: Usage, call: str) -> list[str]:
    """Python that fills the dict `inputs`, evaluates `call`, and prints the dict that it gives."""

    def zeros(port: Port) -> str:
        if port.dtype == "string":
            return f'np.full([{sizes(port)}], b"", object)'
        return f"np.zeros([{sizes(port)}], {python(port.dtype)})"

    return [
        "inputs = {}",
        *(f"inputs[{python(n)}] = {zeros(x)}  # {remark(x)}" for n, x in usage.inputs.items()),
        f"outputs = {call}",
        *(f"print(outputs[{python(name)}])  # {text}" for name, _, text in output_remarks(usage)),
    ]


def javascript_call(usage: Usage, tensor: str, call: str, read: str) -> list[str]:
    """As `python_call`. `tensor` has the fields data, shape and dtype; `read` follows an output."""

    def zeros(port: Port) -> str:
        data = f"new {JAVASCRIPT_ARRAYS[port.dtype]}({port.example_size})"
        return tensor.format(data=data, shape=f"[{sizes(port)}]", dtype=javascript(port.dtype))

    return [
        "const inputs = {};",
        *(f"inputs[{javascript(n)}] = {zeros(x)}; // {remark(x)}" for n, x in usage.inputs.items()),
        f"const outputs = {call};",
        *(
            f"console.log(await outputs[{javascript(name)}]{read}); // {text}"
            for name, _, text in output_remarks(usage)
        ),
    ]


def cpp_program(headers: Iterable[str], body: Iterable[str]) -> list[str]:
    includes = (f"#include {header}" for header in headers)
    return [*includes, "", "int main() {", *(f"  {line}" for line in body), "}"]
