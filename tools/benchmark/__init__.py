"""The benchmarks behind the figures in docs/. Run nothing else on the machine meanwhile."""

import sys
from pathlib import Path

# Some benchmarks use the examples' models, which are scripts and not a package.
_EXAMPLES = Path(__file__).parents[2] / "examples"
sys.path += [str(_EXAMPLES), str(_EXAMPLES / "smollm2")]
