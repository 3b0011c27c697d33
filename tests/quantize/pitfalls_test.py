"""Small models on which quantizers are known to fail, each with the right result."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import quantize
from tests import devices
from tests.oracles import File, decode, encode, normal, sqnr, steps_apart

L = keras.layers
IMAGE = (8, 8, 4)


def norm(**options):
    """Returns a batch norm whose every weight matters."""
    spread, above_zero = (
        keras.initializers.RandomNormal(0, 0.5),
        keras.initializers.RandomUniform(0.5, 2),
    )
    weights = {
        "beta": spread,
        "moving_mean": spread,
        "gamma": above_zero,
        "moving_variance": above_zero,
    }
    return L.BatchNormalization(**{f"{k}_initializer": v for k, v in weights.items()} | options)


def chain(*layers, shape=IMAGE):
    return keras.Sequential([keras.Input(shape), *layers])


def functional(function, shape=IMAGE):
    inputs = keras.Input(shape)
    return keras.Model(inputs, function(inputs))


class PitfallTest(tf.test.TestCase, parameterized.TestCase):
    def setUp(self):
        super().setUp()
        keras.utils.set_random_seed(0)

    def check(self, model, ops=None, samples=None, decibels=25, **options):
        """Exports with the defaults, and compares with float and with the simulation."""
        samples = normal(32, *model.input_shape[1:]) if samples is None else samples
        qmodel = quantize.prepare(model, samples, **options)
        file = File.export(qmodel)
        self.assertNotIn("FLOAT32", file.types)
        if ops:
            self.assertEqual([op for op in file.ops if op != "RESHAPE"], ops.split())
        wanted = model.predict_on_batch(samples) if hasattr(model, "predict") else model(samples)
        self.assertGreater(sqnr(wanted, file(samples)), decibels)
        self.assertLess(steps_apart(file, file(samples), qmodel(samples)), 0.5)
        return file

    def test_conv_1d_fuses_bias_and_relu(self):
        model = chain(L.Conv1D(4, 3, activation="relu", bias_initializer="ones"), shape=(9, 2))
        file = self.check(model, "CONV_2D")
        conv = file.graph.operators[file.ops.index("CONV_2D")]
        self.assertEqual(conv.builtinOptions.fusedActivationFunction, 1)

    def test_separable_conv_without_bias(self):
        self.check(
            chain(L.SeparableConv2D(4, 3, use_bias=False), norm()), "DEPTHWISE_CONV_2D CONV_2D"
        )

    def test_every_tensor_gets_a_range(self):
        def network(x):
            x = L.Concatenate()([L.Conv2D(4, 1)(x * 0.5 - 1.0)])
            return L.Multiply()([x, L.Subtract()([x, L.Conv2D(4, 1)(x)])])

        file = self.check(functional(network))
        for tensor, kind in zip(file.graph.tensors, file.types):
            self.assertTrue(kind == "INT32" or tensor.quantization.scale.min() > 0)

    @parameterized.named_parameters(
        ("transposed", lambda: [L.Conv2DTranspose(3, 3, 2), norm()], "TRANSPOSE_CONV"),
        ("dilated", lambda: [L.Conv2D(3, 3, dilation_rate=2), norm()], "CONV_2D"),
        (
            "multiplier",
            lambda: [L.DepthwiseConv2D(3, depth_multiplier=2), norm()],
            "DEPTHWISE_CONV_2D",
        ),
        (
            "channels_first",
            lambda: [L.Conv2D(2, 3, data_format="channels_first"), norm(axis=1)],
            "TRANSPOSE CONV_2D TRANSPOSE",
        ),
        ("zero_gamma", lambda: [L.Conv2D(3, 3), norm(gamma_initializer="zeros")], "CONV_2D"),
        ("before_linear", lambda: [norm(), L.ReLU(), L.Conv2D(3, 3)], "DEPTHWISE_CONV_2D CONV_2D"),
        ("after_dropout", lambda: [L.Conv2D(3, 3), L.Dropout(0.5), norm(), L.ReLU()], "CONV_2D"),
    )
    def test_batch_norm(self, layers, ops):
        self.check(chain(*layers()), ops)

    def test_per_tensor_weights_use_the_folded_kernel(self):
        file = self.check(chain(L.Conv2D(3, 3), norm()), "CONV_2D", per_channel=False)
        weights = file.graph.tensors[file.graph.operators[0].inputs[1]]
        self.assertLen(weights.quantization.scale, 1)

    def test_concat_operands_have_one_range(self):
        model = functional(
            lambda x: L.Concatenate()([keras.ops.clip(x * 3, -6, 6), keras.ops.sigmoid(x)])
        )
        file = self.check(model)
        concat = file.graph.operators[file.ops.index("CONCATENATION")]
        grids = [file.graph.tensors[i].quantization for i in (*concat.inputs, *concat.outputs)]
        self.assertLen({(grid.scale[0], grid.zeroPoint[0]) for grid in grids}, 1)

    def test_open_batch_leaves_no_shape_arithmetic(self):
        def network(x):
            return tf.reshape(tf.nn.relu(x), [tf.shape(x)[0], -1, tf.shape(x)[3] * 2])

        self.check(network, "ADD", normal(8, *IMAGE))  # XNNPACK rectifies in a sum.

    @parameterized.parameters("litert", "tflite-micro")
    def test_upsampling_is_one_resize(self, target):
        self.check(chain(L.UpSampling2D((2, 3))), "RESIZE_NEAREST_NEIGHBOR", target=target)

    def test_dense_on_three_axes(self):
        self.check(chain(L.Dense(3, bias_initializer="ones"), shape=(5, 4)), "FULLY_CONNECTED")

    def test_bias_with_four_axes_is_stored_flat(self):
        def network(x):
            return tf.nn.conv2d(x, normal(1, 1, 4, 3), 1, "SAME") + normal(1, 1, 1, 3)

        file = self.check(network, "CONV_2D", normal(8, *IMAGE))
        self.assertAllEqual(file.graph.tensors[file.graph.operators[0].inputs[2]].shape, [3])

    def test_one_constant_in_two_roles(self):
        def network(x):
            shared = tf.constant(normal(4))
            x = tf.nn.relu(tf.nn.conv2d(x, normal(1, 1, 4, 4), 1, "SAME") + shared) * 100.0
            return tf.nn.conv2d(x, normal(1, 1, 4, 4, seed=1) / 100, 1, "SAME") + shared

        self.check(network, samples=normal(32, *IMAGE))

    def test_16_bit_layer_without_bias_gets_one(self):
        model = chain(L.Dense(3, use_bias=False), shape=(4096,))
        samples = np.sign(model.weights[0].numpy().T).repeat(2, 0)  # The largest sums there are.
        file = self.check(model, samples=samples, activation_bits=16, target="tflite-micro")
        (dense,) = (op for op, code in zip(file.graph.operators, file.ops) if code != "RESHAPE")
        self.assertEqual(file.types[dense.inputs[2]], "INT64")
        self.assertGreater(sqnr(model(samples), devices.run_on_micro(file, samples)), 40)

    def test_training_starts_from_the_calibrated_model(self):
        model, samples = (
            chain(L.Conv2D(4, 3), norm(), L.ReLU(), L.Dense(2)),
            normal(32, *IMAGE) * 100,
        )
        qmodel = quantize.prepare(model, samples)
        self.assertAllEqual(qmodel(samples, training=True), qmodel(samples))
        self.assertGreater(sqnr(model(samples), qmodel(samples, training=True)), 30)

    @parameterized.parameters(8, 16)
    def test_tiny_filter_beside_a_large_bias(self, bits):
        model = chain(L.Dense(2), shape=(4,))
        model.set_weights([normal(4, 2) * [1, 1e-12], np.array([0, 5.0])])
        file = self.check(model, activation_bits=bits)
        self.assertAllClose(file(normal(4, 4))[0][:, 1], [5] * 4, atol=0.05)

    def test_scores_survive_beside_coordinates(self):
        model = functional(
            lambda x: L.Concatenate()([L.Dense(4)(x) * 300, L.Dense(3, "sigmoid")(x)]), (6,)
        )
        samples = normal(64, 6)
        scores = self.check(model, samples=samples)(samples)[0][:, 4:]
        self.assertAllClose(scores, model(samples)[:, 4:], atol=0.05)

    def test_mask_input_does_not_set_the_logits_range(self):
        def network(x, mask):
            return tf.nn.softmax(x @ normal(6, 6) + mask)

        samples = [normal(64, 6), np.where(normal(64, 6, seed=1) > 0.5, -1e9, 0).astype("float32")]
        samples[1][:, 0] = 0
        (actual,) = File.export(quantize.prepare(network, samples))(*samples)
        self.assertGreater(sqnr(network(*samples), actual), 22)
        self.assertAllEqual(actual[samples[1] < 0], np.zeros((samples[1] < 0).sum()))

    @parameterized.named_parameters(
        ("subtracted", lambda x, hidden: tf.nn.softmax(x - 1e9 * hidden)),
        ("blended", lambda x, hidden: tf.nn.softmax(x * (1 - hidden) - 1e10 * hidden)),
        ("mild", lambda x, hidden: tf.nn.softmax(x + hidden * -1e3)),
        ("maximum", lambda x, hidden: tf.reduce_max(x + hidden * -1e9, 1)),
        ("sigmoid", lambda x, hidden: tf.sigmoid(x + hidden * -1e9)),
        (
            "argmax",
            lambda x, hidden: tf.argmax(
                tf.where(hidden > 0, -1e9, tf.round(x) + np.float32([0, 0.3, 0.6])), 1
            ),
        ),
    )
    def test_masks_in_other_forms(self, network):
        samples = [normal(64, 3), np.float32(normal(64, 3, seed=1) > 0.5) * np.float32([0, 1, 1])]
        file = File.export(quantize.prepare(network, samples))
        self.assertGreater(sqnr(network(*map(tf.constant, samples)), file(*samples)), 25)

    def test_features_of_very_different_sizes(self):
        def table(sizes):
            scaler = L.Normalization(mean=sizes * 3, variance=sizes**2)
            return chain(scaler, L.Dense(2), shape=(3,)), (normal(64, 3) + 3) * sizes

        model, samples = table(np.float32([1, 30, 300]))
        file = self.check(model, samples=samples, decibels=30)
        self.assertEqual(file.types[file.graph.inputs[0]], "INT16")
        with self.assertWarnsRegex(UserWarning, "more than 16 bits.*allow_float"):
            qmodel = quantize.prepare(*table(np.float32([1e-3, 1, 1e4])))
        with self.assertRaisesRegex(quantize.ExportError, "far from float"):
            quantize.export(qmodel, f"{self.get_temp_dir()}/model.tflite")

    def test_narrow_feature_that_hardly_matters_stays_8_bits(self):
        samples = normal(64, 3) * np.float32([1e-3, 1, 1])
        self.assertNotIn("INT16", self.check(chain(L.Dense(2), shape=(3,)), samples=samples).types)

    def test_peaks_of_a_heat_map_are_not_clipped(self):
        def network(x):
            heat = tf.sigmoid(tf.nn.conv2d(x, normal(3, 3, 4, 2) / 8, 1, "SAME"))
            return tf.math.top_k(tf.reshape(heat, [-1, 128]), 3).values

        samples = normal(128, *IMAGE)
        file = File.export(quantize.prepare(network, samples))
        self.assertAllClose(file(samples)[0], network(samples), atol=0.01)

    def test_logarithm_of_power(self):
        def network(x):
            return tf.math.log(tf.reduce_mean(tf.square(x), -1) + 1e-4)

        samples = normal(32, 8, 8) * np.geomspace(0.05, 1, 8, dtype="f")[:, None]
        file = File.export(quantize.prepare(network, samples))
        self.assertGreater(sqnr(network(samples), file(samples)), 30)

    def test_columns_of_ids_that_are_declared_float(self):
        model = functional(
            lambda x: L.Embedding(900, 4)(x[:, 0]) + L.Embedding(900, 4)(x[:, 1]), (2,)
        )
        self.check(model, samples=np.arange(0, 900, 25, "f").reshape(-1, 2))

    @parameterized.parameters((128, 0.03), (600, 0.3))
    def test_attention_over_many_keys(self, keys, sharpness):
        def network(x):
            return tf.nn.softmax(tf.matmul(x[:, :4], x, transpose_b=True) * sharpness) @ (x + 1.0)

        samples = normal(8, keys, 8)
        file = File.export(quantize.prepare(network, samples))
        self.assertGreater(sqnr(network(samples), file(samples)), 35)

    def test_ids_that_keras_casts_to_float_and_back(self):
        inputs = keras.Input((3,), dtype="int32")
        model = keras.Model(inputs, L.CategoryEncoding(900, "one_hot")(inputs))
        ids = np.arange(0, 900, 25, np.int32).reshape(-1, 3)
        self.assertAllClose(self.check(model, samples=ids)(ids)[0], model(ids))

    def test_constant_channel_and_dead_layer(self):
        def network(x):
            dead = L.Dense(3, "relu", bias_initializer=keras.initializers.Constant(-1e3))(x)
            return L.Add()([L.Dense(3)(x), dead, L.Dense(3, kernel_initializer="zeros")(dead)])

        samples = normal(32, 4) * [1, 1, 0, 0] + [0, 0, 2, 0]
        file = self.check(functional(network, (4,)), samples=samples.astype("float32"))
        scales = np.concatenate(
            [t.quantization.scale for t in file.graph.tensors if t.quantization]
        )
        self.assertTrue(np.isfinite(scales).all() and (scales > 0).all())

    @parameterized.parameters("fast", "best")
    def test_one_outlier_does_not_ruin_the_rest(self, effort):
        model, samples = chain(L.Dense(8, "relu"), L.Dense(3), shape=(6,)), normal(64, 6)
        spoilt = np.concatenate([samples, samples[:1] * 1000])
        file = File.export(quantize.prepare(model, spoilt, effort=effort))
        self.assertGreater(sqnr(model(samples), file(samples)), 30)

    @parameterized.product(scale=[1e-12, 1e-5, 1e5, 1e9], bits=[8, 16])
    def test_extreme_scale_ratios(self, scale, bits):
        def network(x):
            scaled = L.Dense(4)(x) * scale
            gated = keras.ops.sigmoid(scaled) * x
            return [gated + x, scaled + L.Dense(4)(x), keras.ops.softmax(scaled) * scaled + x]

        model, samples = functional(network, (4,)), normal(64, 4)
        actual = File.export(quantize.prepare(model, samples, activation_bits=bits))(samples)
        for wanted, result in zip(model(samples), actual):
            self.assertGreater(sqnr(wanted, result), 12)

    @parameterized.parameters(L.LSTM, L.GRU)
    def test_stateful_layer_is_one_step(self, layer):
        inputs = keras.Input(batch_shape=(1, 1, 3))
        model = keras.Model(inputs, layer(4, stateful=True)(inputs))
        samples = normal(40, 1, 3)
        file = File.export(quantize.prepare(model, samples))
        self.assertNotIn("WHILE", file.ops)
        interpreter = file.interpreter()
        (x, *reads), (y, *writes) = (
            interpreter.get_input_details(),
            interpreter.get_output_details(),
        )
        self.assertNotEmpty(reads)
        self.assertEqual([d["quantization"] for d in reads], [d["quantization"] for d in writes])
        state, actual = [np.zeros(d["shape"], d["dtype"]) for d in reads], []
        for sample in samples:
            for detail, array in zip([x, *reads], [encode(x, sample[None]), *state]):
                interpreter.set_tensor(detail["index"], array)
            interpreter.invoke()
            state = [interpreter.get_tensor(d["index"]) for d in writes]
            actual.append(decode(y, interpreter.get_tensor(y["index"])))
        self.assertGreater(sqnr([model(sample[None]) for sample in samples], actual), 30)

    def test_unrolled_weights_are_stored_once(self):
        short, long = (self.check(chain(L.LSTM(64), shape=(steps, 64))) for steps in (3, 12))
        stored = [
            sum(b.data.size for b in f.model.buffers if b.data is not None) for f in (short, long)
        ]
        self.assertLess(stored[1], 1.02 * stored[0])

    def test_nested_model_gives_the_flat_result(self):
        layers = [L.Conv2D(3, 3), norm(), L.ReLU(), L.Dense(2)]
        flat, nested = chain(*layers), chain(chain(*layers[:2]), keras.Sequential(layers[2:]))
        samples = normal(32, *IMAGE)
        self.assertAllEqual(self.check(nested)(samples), self.check(flat)(samples))

    def test_shared_tower_has_one_weight_and_two_biases(self):
        tower = chain(L.Dense(5, bias_initializer="ones"), norm(), shape=(4,))
        left, right = keras.Input((4,)), keras.Input((4,))
        model = keras.Model([left, right], [tower(left), tower(right)])
        samples = [normal(32, 4), normal(32, 4, seed=1) * 20]
        qmodel = quantize.prepare(model, samples)
        file = File.export(qmodel)
        self.assertLen([w for w in qmodel.trainable_weights if w.shape == (4, 5)], 1)
        first, second = ([file.graph.tensors[i] for i in op.inputs] for op in file.graph.operators)
        self.assertEqual(first[1].buffer, second[1].buffer)
        self.assertNotEqual(first[2].buffer, second[2].buffer)
        for wanted, actual in zip(model(samples), file(*samples)):
            self.assertGreater(sqnr(wanted, actual), 30)

    def test_training_leftovers_are_bound_and_folded(self):
        v1 = tf.compat.v1
        with tf.Graph().as_default() as graph:
            is_training, keep = (
                v1.placeholder(tf.bool, [], "on"),
                v1.placeholder(tf.float32, [], "keep"),
            )
            x = tf.nn.conv2d(
                v1.placeholder(tf.float32, [None, *IMAGE], "x"), normal(3, 3, 4, 2), 1, "SAME"
            )
            stopped, running = tf.raw_ops.Switch(data=x, pred=is_training)
            gamma, beta, mean, variance = np.abs(normal(4, 2)) + 0.5
            live = v1.nn.fused_batch_norm(running, gamma, beta)[0]
            frozen = v1.nn.fused_batch_norm(
                stopped, gamma, beta, mean, variance, is_training=False
            )[0]
            y = tf.nn.dropout(tf.nn.relu(tf.raw_ops.Merge(inputs=[frozen, live])[0]), 1 - keep)
            samples = normal(16, *IMAGE)
            wanted = v1.Session().run(y, {"x:0": samples, is_training: False, keep: 1})
        feeds = {"on": False, "keep": 1.0}
        file = File.export(
            quantize.prepare(graph.as_graph_def(), samples, outputs=[y.name], feeds=feeds)
        )
        self.assertEqual(file.ops, ["CONV_2D"])
        self.assertGreater(sqnr(wanted, file(samples)), 30)

    def test_layers_named_like_ops(self):
        def network(x):
            x = L.Multiply(name="mul")([L.Add(name="add")([x, x]), x])
            return L.Dense(2, name="MatMul")(L.GRU(3, unroll=True)(L.LayerNormalization()(x)))

        self.check(functional(network, (2, 16)), decibels=20)

    def test_heads_keep_their_order_and_names(self):
        model = functional(lambda x: [L.Dense(n, name=name)(x) for n, name in enumerate("zam", 1)])
        interpreter = self.check(model).interpreter()
        self.assertEqual([d["name"] for d in interpreter.get_output_details()], ["z", "a", "m"])
        self.assertCountEqual(interpreter.get_signature_list()["serving_default"]["outputs"], "zam")

    def test_unsupported_ops_are_listed_in_one_error(self):
        def network(x):
            return tf.linalg.inv(x, name="inverse") + tf.linalg.cholesky(x)

        with self.assertRaisesRegex(
            quantize.UnsupportedError, "(?s)MatrixInverse at inverse.*Cholesky"
        ):
            quantize.prepare(network, normal(4, 4, 4))
