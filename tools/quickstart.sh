#!/usr/bin/env bash
# Sets up (see setup.sh), then trains a small CNN, exports it, reloads it and scores both.
set -euo pipefail
cd "$(dirname "$0")/.."

venv=$(tools/setup.sh tensorflow,examples)
TF_CPP_MIN_LOG_LEVEL=${TF_CPP_MIN_LOG_LEVEL:-2} exec "$venv/bin/python" examples/quickstart.py "$@"
