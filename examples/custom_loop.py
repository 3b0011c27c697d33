"""Trains a quantized model from scratch in a GradientTape loop, and exports it."""

import keras
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits

import quantize

keras.utils.set_random_seed(0)
x, y = load_digits(return_X_y=True)
x = x.astype("float32") / 16
batches = tf.data.Dataset.from_tensor_slices((x[:1400], y[:1400])).shuffle(1400).repeat().batch(64)

model = keras.Sequential(
    [
        keras.Input((64,)),
        keras.layers.Dense(32, kernel_regularizer=keras.regularizers.L2(1e-4)),
        keras.layers.BatchNormalization(momentum=0.9),
        keras.layers.ReLU(),
        keras.layers.Dense(10),
    ]
)
schedule = quantize.Schedule(quant_delay=100, freeze_bn_delay=250)
qmodel = quantize.prepare(model, x[:1400], schedule=schedule)
optimizer = keras.optimizers.Adam(3e-3)


@tf.function
def step(images, labels):
    with tf.GradientTape() as tape:
        logits = qmodel(images, training=True)
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        loss += sum(qmodel.losses)
    variables = qmodel.trainable_variables  # The weights and the ranges.
    optimizer.apply(tape.gradient(loss, variables), variables)


for batch in batches.take(300):
    step(*batch)

print(f"integer: {np.mean(np.argmax(qmodel(x[1400:]), 1) == y[1400:]):.1%}")
print(quantize.export(qmodel, "digits.tflite"))
