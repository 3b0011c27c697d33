"""Trains under a strategy, and saves what each local replica holds. Devices need a new process."""

import os
import sys

import keras
import numpy as np
import tensorflow as tf

import quantize
from tests.oracles import normal

X, LABELS = normal(32, 4), np.arange(32) % 3
SCHEDULE = {"quant_delay": 1, "freeze_bn_delay": 3}


def prepared(*, from_scratch=False):
    keras.utils.set_random_seed(0)
    L = keras.layers
    layers = [L.Dense(8, kernel_regularizer="l2"), L.BatchNormalization(), L.ReLU()]
    layers += [L.Dropout(0.2)] if from_scratch else []
    model = keras.Sequential([keras.Input((4,)), *layers, L.Dense(3, kernel_constraint="max_norm")])
    schedule = quantize.Schedule(**SCHEDULE) if from_scratch else None
    return quantize.prepare(model, X, effort="fast", schedule=schedule)


def dataset():
    return tf.data.Dataset.from_tensor_slices((X, LABELS)).batch(16)


def with_fit(strategy, **options):
    with strategy.scope():
        qmodel = prepared(**options)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        qmodel.compile(keras.optimizers.SGD(0.05), loss, metrics=["accuracy"])
    logs = qmodel.fit(dataset(), epochs=2, validation_data=dataset(), shuffle=False, verbose=0)
    return qmodel, logs.history["val_loss"]


def with_loop(strategy):
    with strategy.scope():
        qmodel, optimizer = prepared(), keras.optimizers.SGD(0.05)
        optimizer.build(qmodel.trainable_variables)

    def step(x, labels):
        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
                labels, qmodel(x, training=True)
            )
            loss = tf.nn.compute_average_loss(losses)
            loss += tf.nn.scale_regularization_loss(tf.add_n(qmodel.losses))
        optimizer.apply(tape.gradient(loss, qmodel.trainable_variables), qmodel.trainable_variables)

    run = tf.function(lambda batch: strategy.run(step, batch))
    for batch in strategy.experimental_distribute_dataset(dataset().repeat(2)):
        run(batch)
    return qmodel


def main(path):
    if "TF_CONFIG" in os.environ:
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
    else:
        (cpu,) = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * 2
        )
        strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    fitted, losses = with_fit(strategy)
    models = {
        "fit": fitted,
        "loop": with_loop(strategy),
        "scratch": with_fit(strategy, from_scratch=True)[0],
    }
    arrays = {
        f"{kind}/{i}": [part.numpy() for part in strategy.experimental_local_results(weight.value)]
        for kind, qmodel in models.items()
        for i, weight in enumerate(qmodel.weights)
    }
    quantize.export(models["scratch"], f"{path}.tflite")
    np.savez(path, losses=losses, **arrays)


if __name__ == "__main__":
    main(sys.argv[1])
