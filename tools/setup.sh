#!/usr/bin/env bash
# Installs this checkout with the given extras in a virtual environment, and prints its folder.
#
#   tools/setup.sh tensorflow,examples
#   tools/setup.sh all
#
# PYTHON       the interpreter; python3 by default
# VENV         the folder; .venv-3.11 for Python 3.11, and so on, by default
# JAX_VERSION  a release of JAX; the newest supported one by default
# CONSTRAINTS  a file of versions to keep to, such as requirements.lock
set -euo pipefail
cd "$(dirname "$0")/.."

extras=${1:-tensorflow}
[ "$extras" != all ] || extras=tensorflow,orbax,tflite,onnx,micro,litertlm,serving,hub,examples,test
python=${PYTHON:-python3}
if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
  echo "jax2tf needs Python 3.11 or later; name one, as in PYTHON=python3.12" >&2
  exit 1
fi
venv=${VENV:-.venv-$("$python" -c 'import sys; print(*sys.version_info[:2], sep=".")')}
[ -x "$venv/bin/pip" ] || "$python" -m venv "$venv" >&2
venv=$(cd "$venv" && pwd)

packages=(--editable ".[$extras]" ${JAX_VERSION:+"jax==$JAX_VERSION"} ${CONSTRAINTS:+-c "$CONSTRAINTS"})
echo "Installing into $venv; the first time takes a few minutes" >&2
if command -v uv >/dev/null; then
  uv pip install --quiet --python "$venv/bin/python" "${packages[@]}" >&2
else
  "$venv/bin/python" -m pip install --quiet "${packages[@]}" >&2
fi
echo "$venv"
