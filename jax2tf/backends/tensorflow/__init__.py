"""Our ops as TensorFlow's, for `convert` and for each format that is a TensorFlow graph."""

NEEDS_TENSORFLOW = "tensorflow", "TensorFlow: pip install tensorflow (or tensorflow-cpu)"
