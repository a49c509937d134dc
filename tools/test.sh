#!/usr/bin/env bash
# Sets up Python's packages (see setup.sh) and node's, then runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

venv=$(tools/setup.sh all)
if ! command -v npm >/dev/null; then
  echo "The TF.js tests need Node.js and npm; install them, or run $venv/bin/pytest without" >&2
  exit 1
fi
if [ ! node_modules/.package-lock.json -nt package-lock.json ]; then
  npm ci --no-audit --no-fund
fi
# Without bytecode, each process that a test starts spends ten seconds on compiling TensorFlow.
unset PYTHONDONTWRITEBYTECODE
# With an arena for each thread, TensorFlow and JAX hold on to twice the memory.
export MALLOC_ARENA_MAX=2
# tests/conftest.py makes the groups.
exec "$venv/bin/python" -m pytest -n 2 --dist loadgroup --no-loadscope-reorder "$@"
