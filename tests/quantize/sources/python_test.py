"""Keras models, modules and functions give Programs that compute what they do."""

import keras
import numpy as np
import tensorflow as tf
import tf_keras
from absl.testing import parameterized

from quantize.errors import ModelError
from quantize.sources import load, specialize
from tests.quantize.sources_helpers import inference_ops, normal, ops, randomize, run, spec

BOTH = parameterized.named_parameters(("keras3", keras), ("keras2", tf_keras))
LOOPS = {"While", "StatelessWhile"}


class Case(tf.test.TestCase, parameterized.TestCase):
    def assertComputes(self, program, inputs, expected, **tolerance):
        tolerance = {"atol": 1e-5, "rtol": 1e-5} | tolerance
        self.assertAllClose(run(program, inputs), tf.nest.flatten(expected), **tolerance)


class KerasTest(Case):
    @BOTH
    def test_graph_is_flat_stateless_and_named_after_layers(self, k):
        inner = k.Sequential([k.layers.Conv2D(4, 3, groups=2, name="conv")], name="inner")
        x = k.Input((None, None, 2), name="image")
        y = k.layers.BatchNormalization(name="conv_1")(inner(x))
        model = randomize(k.Model(x, k.layers.GlobalAveragePooling2D(name="pool")(y)))
        program = load(model, data_specs=spec(6, 6, 2))

        self.assertEqual(
            [(p.name, p.shape) for p in program.inputs], [("image", (None,) * 3 + (2,))]
        )
        self.assertEqual([(p.name, p.shape) for p in program.outputs], [("pool", (None, 4))])
        self.assertIsNone(program.batch_size)
        self.assertComputes(program, [normal(3, 5, 7, 2)], model(normal(3, 5, 7, 2)))
        seen = set()
        for node in program.graph_def.node:
            self.assertContainsSubset({name.partition(":")[0] for name in node.input}, seen)
            self.assertNotRegex(node.op + node.name, "Variable(Op|V2)$|VarHandle|PartitionedCall")
            seen.add(node.name)
        convolution = next(node for node in program.graph_def.node if node.op == "Conv2D")
        self.assertStartsWith(convolution.name, "inner/conv/")
        self.assertEqual(load(model).graph_def, program.graph_def)

    @BOTH
    def test_dicts_keep_their_names(self, k):
        inputs = {"b": k.Input((2,), name="b"), "a": k.Input((3,), name="a")}
        joined = k.layers.Concatenate()([inputs["a"], inputs["b"]])
        model = k.Model(inputs, {"z": k.layers.Dense(1)(joined), "y": k.layers.Dense(4)(joined)})
        program = load(model)
        data = {"a": normal(2, 3), "b": normal(2, 2)}
        results = run(program, [data[port.name] for port in program.inputs])
        for name, expected in model(data).items():
            self.assertEqual(program.outputs[program.output_structure[name]].name, name)
            self.assertAllClose(results[program.output_structure[name]], expected)
        self.assertEqual(program.inputs[program.input_structure["b"]].name, "b")

    @BOTH
    def test_lists_keep_their_order(self, k):
        second, first = k.Input((2,), name="z"), k.Input((3,), name="a")
        shared = k.layers.Dense(1, name="y")(first)
        model = k.Model([second, first], [shared, k.layers.Dense(4, name="b")(second), shared])
        program = load(model, training=False)
        self.assertEqual([port.name for port in program.inputs], ["z", "a"])
        self.assertEqual([port.name for port in program.outputs], ["y", "b", "y_2"])
        self.assertLen({port.tensor for port in program.outputs}, 3)
        data = [normal(2, 2), normal(2, 3)]
        self.assertComputes(program, data, model(data))

    @BOTH
    def test_unbuilt_subclass_takes_its_inputs_from_the_data(self, k):
        class Net(k.Model):
            def __init__(self):
                super().__init__()
                self.dense = k.layers.Dense(2)

            def call(self, x):
                return self.dense(x)

        model = Net()
        with self.assertRaisesRegex(ModelError, "input_shapes"):
            load(model)
        program = load(model, data_specs=spec(3, dtype=tf.float64))
        self.assertEqual(program.inputs[0].dtype, "float32")
        self.assertComputes(program, [normal(4, 3)], model(normal(4, 3)))
        self.assertEqual(load(model).inputs, program.inputs)
        self.assertEqual(load(model, data_specs=spec(3, dtype=tf.uint8)).inputs, program.inputs)

    @BOTH
    def test_frozen_layers_and_embeddings(self, k):
        table = k.layers.Embedding(9, 4, name="table", trainable=False)
        model = k.Sequential([k.Input((5,), dtype="int32"), table, k.layers.Dense(2, name="head")])
        program = load(model)
        self.assertEqual({"head" in v.name: v.trainable for v in program.variables}, {0: 0, 1: 1})
        self.assertIn("GatherV2", ops(program))
        ids = np.arange(10, dtype=np.int32).reshape(2, 5) % 9
        self.assertComputes(program, [ids], model(ids))

    @parameterized.parameters(
        (keras, "mixed_float16"), (keras, "float64"), (tf_keras, "mixed_bfloat16")
    )
    def test_other_floats_become_float32(self, k, policy):
        layers = [k.layers.Dense(4, "tanh", dtype=policy), k.layers.Dropout(0.5, dtype=policy)]
        model = k.Sequential([k.Input((3,)), *layers])
        program = load(model)
        self.assertNotIn("Cast", inference_ops(program))
        self.assertEqual(
            {v.value.dtype.name for v in program.variables if v.trainable}, {"float32"}
        )
        self.assertLen(program.training.detours, 1)
        x = normal(2, 3)
        self.assertComputes(program, [x], tf.cast(model(x), tf.float32), atol=0.02)

    @BOTH
    def test_recurrent_layers_unroll_to_the_length_of_the_data(self, k):
        both_ways = k.layers.Bidirectional(k.layers.GRU(3, return_sequences=True))
        model = randomize(k.Sequential([k.Input((None, 2)), both_ways, k.layers.LSTM(3)]))
        x = normal(2, 4, 2)
        unrolled = load(model, data_specs=spec(4, 2), training=False)
        self.assertEqual(unrolled.inputs[0].shape, (None, 4, 2))
        self.assertEmpty(ops(unrolled) & LOOPS)
        self.assertLen(unrolled.variables, 9)
        self.assertComputes(unrolled, [x], model(x))

    @BOTH
    def test_loop_of_unknown_length_reads_weights_by_value(self, k):
        model = randomize(k.Sequential([k.Input((None, 2)), k.layers.GRU(3)]))
        program, x = load(model), normal(2, 4, 2)
        self.assertNotEmpty(ops(program) & LOOPS)
        self.assertComputes(program, [x], model(x))
        bound = specialize(program, [(4, 2)])
        self.assertEmpty(ops(bound) & LOOPS)
        self.assertComputes(bound, [x], model(x))

    @BOTH
    def test_stateful_layer_gives_states(self, k):
        model = k.Sequential([k.Input((2, 3), batch_size=1), k.layers.LSTM(4, stateful=True)])
        program, x = load(model), normal(1, 2, 3)
        self.assertEqual((len(program.states), program.batch_size), (2, 1))
        self.assertIsNone(program.training.refusal)
        self.assertEmpty(program.training.updates)
        fetches, values = [program.outputs[0].tensor, *(s.write for s in program.states)], {}
        for _ in range(2):
            y, *written = run(program, [x], fetches, values)
            values = {state.read: tf.constant(v) for state, v in zip(program.states, written)}
            self.assertAllClose(y, model(x), atol=1e-5)

    @BOTH
    def test_declared_batch_size_is_freed(self, k):
        model = k.Sequential([k.Input((2, 3), batch_size=4), k.layers.Flatten(), k.layers.Dense(2)])
        program = load(model)
        self.assertIsNone(program.batch_size)
        self.assertComputes(program, [normal(4, 2, 3)[:3]], model(normal(4, 2, 3))[:3])

    def test_cut_at_layers(self):
        layers = [keras.layers.Dense(3, activity_regularizer="l2", name=name) for name in "abcd"]
        norm = keras.layers.BatchNormalization()
        model = keras.Sequential([keras.Input((2,)), *layers[:2], norm, *layers[2:]])
        program, x = load(model, inputs=["a"], outputs=["c"]), normal(2, 3)
        self.assertComputes(program, [x], layers[2](norm(layers[1](x))))
        with self.assertRaisesRegex(ModelError, "Did you mean 'b/MatMul'"):
            load(model, outputs=["b/Matmul"])

    def test_broken_weights_are_named(self):
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, name="head")])
        model.layers[0].bias.assign([np.nan])
        with self.assertRaisesRegex(ModelError, "head/bias.*NaN"):
            load(model)

    def test_specialize_keeps_training(self):
        layers = [keras.layers.Conv1D(2, 2), keras.layers.BatchNormalization()]
        model = keras.Sequential([keras.Input((None, 1)), *layers, keras.layers.Dropout(0.5)])
        program, x = load(randomize(model)), normal(4, 5, 1)
        bound = specialize(program, [(None, 5, 1)])
        self.assertEqual(bound.outputs[0].shape, (None, 4, 2))
        for mode in ({}, {"training": True}, {"training": True, "live_norms": True}):
            self.assertAllClose(run(bound, [x], **mode), run(program, [x], **mode))
        with self.assertRaisesRegex(ModelError, r"takes \[None, None, 1\]"):
            specialize(program, [(5, 3)])


class Linear(tf.Module):
    def __init__(self):
        self.w = tf.Variable(normal(3, 2), name="w")
        self.b = tf.Variable(normal(2), name="w", trainable=False)

    def __call__(self, x):
        return x @ self.w + self.b


class FunctionTest(Case):
    @parameterized.parameters(
        lambda module: module,
        lambda module: lambda x: module(x),
        lambda module: tf.function(module),
        lambda module: tf.function(module.__call__, input_signature=[spec(3)]),
        lambda module: tf.function(module.__call__).get_concrete_function(spec(3)),
    )
    def test_every_kind_of_callable(self, wrap):
        module = Linear()
        program = load(wrap(module), data_specs=spec(3))
        self.assertEqual(sorted(v.trainable for v in program.variables), [False, True])
        self.assertComputes(program, [normal(4, 3)], module(normal(4, 3)))

    def test_methods_are_chosen_by_signature(self):
        class Pair(tf.Module):
            @tf.function(input_signature=[spec(2), spec(2)])
            def add(self, left, right):
                return {"sum": left + right}

            @tf.function(input_signature=[spec(2)])
            def negate(self, x):
                return -x

        with self.assertRaisesRegex(ModelError, r"signature.*\['add', 'negate'\]"):
            load(Pair())
        program = load(Pair(), signature="add")
        self.assertEqual(
            [p.name for p in program.inputs + program.outputs], ["left", "right", "sum"]
        )

    def test_keras_layers_within_stay_frozen(self):
        dense = keras.layers.Dense(2, trainable=False, name="inner")
        dense.build((None, 3))
        dense.trainable = False
        program = load(lambda x: dense(x), data_specs=spec(3))
        self.assertEqual([v.trainable for v in program.variables], [False, False])
        self.assertIn("inner/MatMul", [node.name for node in program.graph_def.node])

    def test_branch_on_the_data_reads_weights_by_value(self):
        module, table = Linear(), tf.Variable(normal(4, 2))

        def branching(x):
            if tf.reduce_sum(x) > 0:
                return module(x)
            return tf.gather(table, tf.argmax(x, axis=1))

        program = load(branching, data_specs=spec(3))
        for x in (np.abs(normal(2, 3)), -np.abs(normal(2, 3))):
            self.assertComputes(program, [x], branching(x))

    def test_assignments_keep_their_order(self):
        total, calls = tf.Variable([1.0]), tf.Variable(0)

        def accumulate(x):
            calls.assign_add(1)
            before = total * 10
            total.assign_add(tf.reduce_sum(x, 0))
            total.assign(total * 2)
            return x + before + total

        program = load(accumulate, data_specs=spec(1))
        (state,) = program.states
        results = run(program, [np.float32([[3]])], [program.outputs[0].tensor, state.write])
        self.assertAllClose(results, [[[21]], [8]])
        self.assertAllEqual(total, [1])

    def test_checks_and_logging_are_dropped(self):
        def checked(x, gain):
            tf.debugging.assert_positive(x)
            tf.print(x)
            return tf.debugging.check_numerics(x, "x") * gain

        program = load(checked, data_specs=spec(2), feeds={"gain": 3.0})
        self.assertEqual(ops(program), {"Placeholder", "Const", "Mul"})

    def test_stop_gradient_stays_where_it_matters(self):
        module = Linear()
        program = load(lambda x: tf.stop_gradient(module(x)), data_specs=spec(3))
        self.assertIn("StopGradient", ops(program))
        program = load(lambda x: tf.nn.moments(x, 1)[1], data_specs=spec(3))
        self.assertNotIn("StopGradient", ops(program))
        self.assertComputes(program, [normal(2, 3)], normal(2, 3).var(1))

    def test_python_code_and_tables_are_refused(self):
        with self.assertRaisesRegex(ModelError, "runs Python code"):
            load(lambda x: x + tf.py_function(np.abs, [x], tf.float32), data_specs=spec(3))
        lookup = keras.layers.StringLookup(vocabulary=["five", "seven"])
        with self.assertRaisesRegex(ModelError, "lookup table"):
            load(lambda x: lookup(x), data_specs=spec(3, dtype=tf.string))
        with self.assertRaisesRegex(ModelError, "A dict is not a model"):
            load({})
