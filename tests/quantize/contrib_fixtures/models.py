"""Small networks in the classic style, which TensorFlow 1.15 and today's both build."""

import tensorflow.compat.v1 as tf

SHAPE = (8, 8, 3)


def weights(shape, name="weights"):
    return tf.get_variable(name, shape, initializer=tf.variance_scaling_initializer(2.0))


def vector(name, x, value, trainable=True):
    initializer = tf.constant_initializer(value)
    return tf.get_variable(name, [x.shape[-1]], initializer=initializer, trainable=trainable)


def batch_norm(x, training, fused=True):
    """`training` is a bool or a placeholder."""
    with tf.variable_scope("BatchNorm"):
        gamma, beta = vector("gamma", x, 1.0), vector("beta", x, 0.1)
        moving = [vector("moving_mean", x, 0.0, False), vector("moving_variance", x, 1.0, False)]

        def live():
            if fused:
                return tuple(tf.nn.fused_batch_norm(x, gamma, beta))
            mean, variance = tf.nn.moments(x, list(range(len(x.shape) - 1)))
            return tf.nn.batch_normalization(x, mean, variance, beta, gamma, 1e-3), mean, variance

        def frozen():
            mean, variance = map(tf.convert_to_tensor, moving)
            if fused:
                return tuple(
                    tf.nn.fused_batch_norm(x, gamma, beta, mean, variance, 1e-3, "NHWC", False)
                )
            return tf.nn.batch_normalization(x, mean, variance, beta, gamma, 1e-3), mean, variance

        if training is False:
            return frozen()[0]
        y, *batch = live() if training is True else tf.cond(training, live, frozen)
        for variable, value in zip(moving, batch):
            update = tf.assign_sub(variable, (variable - value) * 0.2)
            tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, update)
        return y


def conv(x, name, channels, size=3, activation=tf.nn.relu, norm=None):
    """No `channels` makes it depthwise."""
    with tf.variable_scope(name):
        kernel = weights([size, size, x.shape[-1], channels or 1])
        x = (tf.nn.conv2d if channels else tf.nn.depthwise_conv2d)(x, kernel, [1] * 4, "SAME")
        x = norm(x) if norm else tf.nn.bias_add(x, vector("biases", x, 0.1))
        return activation(x) if activation else x


def dense(x, name, units, activation=tf.nn.relu):
    with tf.variable_scope(name):
        x = tf.matmul(x, weights([x.shape[-1], units]))
        x = tf.nn.bias_add(x, vector("biases", x, 0.1))
        return activation(x) if activation else x


def flatten(x):
    return tf.reshape(x, [-1, x.shape[1:].num_elements()])


def head(x):
    return dense(tf.reduce_mean(x, [1, 2]), "logits", 4, None)


def mobilenet(x, training, fused=True):
    def norm(x):
        return batch_norm(x, training, fused)

    x = conv(x, "stem", 8, activation=tf.nn.relu6, norm=norm)
    with tf.variable_scope("block"):
        y = conv(x, "expand", 16, 1, tf.nn.relu6, norm)
        y = conv(y, "depthwise", None, 3, tf.nn.relu6, norm)
        x = tf.identity(x + conv(y, "project", 8, 1, tf.identity, norm), name="output")
    return head(x)


def residual(x, training):
    def norm(x):
        return batch_norm(x, training)

    x = conv(x, "stem", 4, norm=norm)
    for name, channels in [("unit_1", 4), ("unit_2", 8)]:
        with tf.variable_scope(name):
            y = conv(conv(x, "conv1", channels, norm=norm), "conv2", channels, 3, None, norm)
            x = x if channels == 4 else conv(x, "shortcut", channels, 1, None, norm)
            x = tf.nn.relu(x + y)
    return head(x)


def last_sum(x, training):
    """Ends in a sum that no activation follows."""
    x = conv(x, "first", 4)
    return x + conv(x, "second", 4, activation=None)


def dense_net(x, training):
    return dense(dense(dense(flatten(x), "fc1", 8), "fc2", 8, tf.nn.relu6), "logits", 4, None)


def unscoped(x, training):
    """Has no scopes, so its ranges are numbered."""
    x = flatten(x)
    for i, units in enumerate([8, 8, 4]):
        x = tf.matmul(x, weights([x.shape[-1], units], f"w{i}"))
        x = x + vector(f"b{i}", x, 0.1)
        x = tf.nn.relu(x) if i < 2 else x
    return x


def dense_block(x, training):
    x = conv(x, "stem", 4)
    for name in ["grow1", "grow2"]:
        x = tf.concat([x, conv(x, name, 4)], 3)
    return head(x)


MODELS = {f.__name__: f for f in [mobilenet, residual, last_sum, dense_net, unscoped, dense_block]}
