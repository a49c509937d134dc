"""Networks in Flax, and again in TensorFlow ops on the same weights."""

import flax.linen as nn
import jax
import tensorflow as tf

from .model import VOCABULARY, Model, random_input

TOKENS, WIDTH, HEADS = 128, 384, 12
RESNET_STAGES = ((64, 3), (128, 4), (256, 6), (512, 3))
MOBILENET_WIDTHS = (64, 128, 128, 256, 256, 512, 512, 512, 512, 512, 512, 1024, 1024)


def resnet(ops, x):
    x = ops.pool(ops.relu(ops.conv(x, "stem", 64, 7, 2)))
    for width, count in RESNET_STAGES:
        for block in range(count):
            name, stride = f"{width}_{block}", 2 if block == 0 and width > 64 else 1
            y = ops.relu(ops.conv(x, f"reduce{name}", width, 1))
            y = ops.relu(ops.conv(y, f"spatial{name}", width, 3, stride))
            y = ops.conv(y, f"expand{name}", 4 * width, 1)
            x = ops.relu(y + (x if block else ops.conv(x, f"skip{name}", 4 * width, 1, stride)))
    return ops.head(x)


def mobilenet(ops, x):
    x = ops.relu6(ops.conv(x, "stem", 32, 3, 2))
    for i, width in enumerate(MOBILENET_WIDTHS):
        stride = 2 if i and width > x.shape[-1] else 1
        x = ops.relu6(ops.conv(x, f"depthwise{i}", None, 3, stride))
        x = ops.relu6(ops.conv(x, f"pointwise{i}", width, 1))
    return ops.head(x)


class FlaxOps:
    relu, relu6 = staticmethod(nn.relu), staticmethod(nn.relu6)

    def conv(self, x, name, width, size, stride=1):
        """A convolution and its batch norm. It is depthwise where `width` is None."""
        options = {"feature_group_count": 1 if width else x.shape[-1], "use_bias": False}
        x = nn.Conv(width or x.shape[-1], (size, size), stride, name=name, **options)(x)
        return nn.BatchNorm(use_running_average=True, name=f"{name}_norm")(x)

    def pool(self, x):
        return nn.max_pool(x, (3, 3), (2, 2), "SAME")

    def head(self, x):
        return nn.Dense(1000, name="head")(x.mean((1, 2)))


class TensorFlowOps:
    relu, relu6 = staticmethod(tf.nn.relu), staticmethod(tf.nn.relu6)

    def __init__(self, variables):
        self.params, self.statistics = variables["params"], variables["batch_stats"]

    def conv(self, x, name, width, size, stride=1):
        kernel, strides = self.params[name]["kernel"], [1, stride, stride, 1]
        if width:
            x = tf.nn.conv2d(x, kernel, strides, "SAME")
        else:
            x = tf.nn.depthwise_conv2d(x, tf.reshape(kernel, (size, size, -1, 1)), strides, "SAME")
        own, running = self.params[f"{name}_norm"], self.statistics[f"{name}_norm"]
        values = own["scale"], own["bias"], running["mean"], running["var"]
        return tf.compat.v1.nn.fused_batch_norm(x, *values, 1e-5, is_training=False)[0]

    def pool(self, x):
        return tf.nn.max_pool2d(x, 3, 2, "SAME")

    def head(self, x):
        return dense(self.params["head"], tf.reduce_mean(x, (1, 2)))


def dense(layer, x):
    bias = tf.reshape(layer["bias"], [-1])
    return tf.nn.bias_add(x @ tf.reshape(layer["kernel"], (x.shape[-1], -1)), bias)


class ConvNet(nn.Module):
    layout: object

    @nn.compact
    def __call__(self, x):
        return self.layout(FlaxOps(), x)


class Encoder(nn.Module):
    layers: int = 6
    width: int = WIDTH

    @nn.compact
    def __call__(self, ids):
        x = nn.Embed(VOCABULARY, self.width, name="table")(ids)
        for i in range(self.layers):
            x += nn.MultiHeadDotProductAttention(HEADS, name=f"attention{i}")(x)
            x = nn.LayerNorm(name=f"first{i}")(x)
            hidden = nn.gelu(nn.Dense(4 * self.width, name=f"wide{i}")(x), approximate=False)
            x = nn.LayerNorm(name=f"second{i}")(x + nn.Dense(self.width, name=f"narrow{i}")(hidden))
        return x.mean(1)


def encoder_by_hand(variables, ids):
    params, depth = variables["params"], WIDTH // HEADS

    def normalised(layer, x):
        moments = tf.nn.moments(x, [-1], keepdims=True)
        return tf.nn.batch_normalization(x, *moments, layer["bias"], layer["scale"], 1e-6)

    def by_head(layer, x):
        return tf.transpose(tf.reshape(dense(layer, x), (-1, TOKENS, HEADS, depth)), (0, 2, 1, 3))

    x = tf.gather(params["table"]["embedding"], tf.reshape(ids, [-1]))
    for i in range(Encoder.layers):
        own = params[f"attention{i}"]
        scores = tf.matmul(
            by_head(own["query"], x) / depth**0.5, by_head(own["key"], x), transpose_b=True
        )
        mixed = tf.transpose(tf.nn.softmax(scores) @ by_head(own["value"], x), (0, 2, 1, 3))
        x = normalised(params[f"first{i}"], x + dense(own["out"], tf.reshape(mixed, (-1, WIDTH))))
        hidden = dense(params[f"wide{i}"], x)
        hidden *= 0.5 * (1 + tf.math.erf(hidden * 0.5**0.5))
        x = normalised(params[f"second{i}"], x + dense(params[f"narrow{i}"], hidden))
    return tf.reduce_mean(tf.reshape(x, (-1, TOKENS, WIDTH)), 1)


class Lstm(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.RNN(nn.OptimizedLSTMCell(256, name="lstm"))(x)[:, -1]


def lstm_by_hand(variables, x):
    def gates(side, part):
        return tf.concat([variables["params"]["lstm"][side + g][part] for g in "ifgo"], -1)

    steps, recurrent = x.shape[1], gates("h", "kernel")
    rows = tf.reshape(tf.transpose(x, (1, 0, 2)), (-1, x.shape[2]))
    drive = tf.reshape(
        tf.nn.bias_add(rows @ gates("i", "kernel"), gates("h", "bias")), (steps, -1, 1024)
    )

    def step(t, memory, state):
        write, keep, new, read = tf.split(tf.gather(drive, t) + state @ recurrent, 4, axis=1)
        memory = tf.sigmoid(keep) * memory + tf.sigmoid(write) * tf.tanh(new)
        return t + 1, memory, tf.sigmoid(read) * tf.tanh(memory)

    blank = tf.zeros((tf.shape(x)[0], 256))
    return tf.while_loop(lambda t, *_: t < steps, step, (0, blank, blank))[-1]


def initialised(module, by_hand, shape, dtype="float32"):
    variables = jax.jit(module.init)(jax.random.key(0), random_input(shape, dtype, 1))
    return Model(module.apply, variables, shape, dtype, by_hand)


def convolutional(layout):
    return initialised(ConvNet(layout), lambda v, x: layout(TensorFlowOps(v), x), (224, 224, 3))


def pretrained_resnet():
    from transformers import FlaxResNetForImageClassification

    model = FlaxResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    return Model(lambda p, x: model(x, params=p).logits, model.params, (3, 224, 224))


def pretrained_minilm():
    from transformers import FlaxBertModel

    model = FlaxBertModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    return Model(
        lambda p, x: model(x, params=p).last_hidden_state, model.params, (TOKENS,), "int32"
    )


NETWORKS = {
    "resnet50": lambda: convolutional(resnet),
    "mobilenet": lambda: convolutional(mobilenet),
    "encoder": lambda: initialised(Encoder(), encoder_by_hand, (TOKENS,), "int32"),
    "lstm": lambda: initialised(Lstm(), lstm_by_hand, (100, 128)),
}
PRETRAINED = {"microsoft/resnet-50": pretrained_resnet, "all-MiniLM-L6-v2": pretrained_minilm}


def repeated(layer, shape):
    """Four of one layer, so that a runtime's time is that of one kernel."""
    module = nn.Sequential([each for _ in range(4) for each in (layer(), nn.relu)])
    return initialised(module, None, shape)


KERNELS = {
    "matmul": lambda: repeated(lambda: nn.Dense(1024), (128, 1024)),
    "convolution": lambda: repeated(lambda: nn.Conv(128, (3, 3)), (28, 28, 128)),
    "depthwise": lambda: repeated(
        lambda: nn.Conv(128, (3, 3), feature_group_count=128), (56, 56, 128)
    ),
}
