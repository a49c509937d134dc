"""Primitives that no mode converts, with the reason and the way out."""

_CALLBACK = (
    "it calls Python, which a TensorFlow graph cannot hold; write it with JAX operations, "
    "or as a TensorFlow function under jax2tf.call_tf"
)
_CUSTOM_CALL = (
    "it calls compiled code that TensorFlow does not have; write it with JAX operations, "
    "or give the primitive a meaning with jax2tf.decomposition"
)

UNSUPPORTED_PRIMITIVES = {
    **dict.fromkeys(("pure_callback", "io_callback", "buffer_callback"), _CALLBACK),
    "ffi_call": _CUSTOM_CALL,
}
