"""The manual's page on language models, and its example."""

import os

import keras
import numpy as np
import pytest
import tensorflow as tf

import quantize
from tests.quantize.docs_test import blocks


class LanguageModelsTest(tf.test.TestCase):
    def setUp(self):
        super().setUp()
        self.addCleanup(os.chdir, os.getcwd())

    def test_the_snippet_runs(self):
        (snippet,) = blocks("docs/language-models.md", "python")
        os.chdir(self.get_temp_dir())
        exec(snippet, {})

    @pytest.mark.slow
    def test_the_example_generates_what_keras_hub_does(self):
        example = pytest.importorskip("examples.text_generation", exc_type=ImportError)
        keras.utils.set_random_seed(0)
        models = example.keras_hub.models
        lm = models.LlamaCausalLM(models.LlamaBackbone(50, 1, 4, 32, 64, 2))
        generator = example.Generator(lm, length=12)
        samples = generator.samples(np.random.default_rng(0).integers(50, size=200))
        options = {"activation_bits": "float", "weight_bits": 16}
        qmodel = quantize.prepare(generator, samples, signature=["prefill", "decode"], **options)
        os.chdir(self.get_temp_dir())
        quantize.export(qmodel, "generator.tflite")
        tokens = example.generate("generator.tflite", [3, 1, 4], 20)
        self.assertLen(tokens, 13)
        ids = np.int32([tokens[:-1]])
        logits = lm({"token_ids": ids, "padding_mask": np.ones_like(ids)})
        self.assertAllEqual(tokens[3:], np.argmax(logits[0, 2:], -1))
