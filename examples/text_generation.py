"""Turns a keras_hub language model into one file with `prefill` and `decode`, and generates text.

python examples/text_generation.py CALIBRATION.txt ["A prompt"] [distilbert/distilgpt2]

It needs keras-hub, safetensors, huggingface_hub and tokenizers. The text file should hold a few
thousand words like those that the model will see.
"""

import pathlib
import sys

import keras_hub
import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import quantize

LENGTH = 128  # Of the prompt and the answer together.


class Generator(tf.Module):
    """`prefill` reads a padded prompt into a new cache, and `decode` adds one token to it."""

    def __init__(self, lm, length=LENGTH):
        self.lm, self.length = lm, length
        sizes = lm.backbone.get_config()
        heads = sizes.get("num_query_heads") or sizes["num_heads"]
        width = sizes.get("head_dim") or sizes["hidden_dim"] // heads
        shape = (1, sizes["num_layers"], 2, length, sizes.get("num_key_value_heads", heads), width)

        def prefill(token_ids):
            # With the hidden states among the outputs, the prompts calibrate the last layer too.
            _, hidden_states, cache = lm.call_with_cache(token_ids, tf.zeros(shape), 0)
            return {"cache": cache, "hidden_states": hidden_states}

        def decode(token_ids, cache, index):
            logits, _, cache = lm.call_with_cache(token_ids, cache, index)
            return {"logits": logits, "cache": cache}

        prompt, token = (tf.TensorSpec((1, size), tf.int32) for size in (length, 1))
        step = [token, tf.TensorSpec(shape), tf.TensorSpec((), tf.int32)]
        self.prefill = tf.function(prefill, input_signature=[prompt])
        self.decode = tf.function(decode, input_signature=step)

    def samples(self, tokens, count=32):
        """Cuts a text into prompts, and takes from each one step of decoding, at some position."""
        count = min(count, len(tokens) // self.length)
        prompts = np.int32(tokens[: count * self.length]).reshape(count, 1, self.length)
        index = np.linspace(0, self.length - 1, count, dtype=np.int32)
        steps = {
            "token_ids": prompts[np.arange(count), :, index, None],
            "cache": np.stack([self.prefill(prompt)["cache"] for prompt in prompts]),
            "index": index,
        }
        return {"prefill": prompts, "decode": steps}


def load(name):
    """Returns a model from Hugging Face, and its tokenizer."""
    lm = keras_hub.models.CausalLM.from_preset(f"hf://{name}", preprocessor=None, dtype="float32")
    return lm, Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))


def generate(path, prompt, count):
    """Returns the prompt's tokens, with `count` more that are each the most likely."""
    interpreter = Interpreter(path)
    prefill, decode = map(interpreter.get_signature_runner, ("prefill", "decode"))
    padded = np.zeros(prefill.get_input_details()["token_ids"]["shape"], np.int32)
    padded[0, : len(prompt)] = prompt
    cache, tokens = prefill(token_ids=padded)["cache"], list(prompt)
    for index in range(len(prompt) - 1, min(len(prompt) - 1 + count, padded.size)):
        step = decode(token_ids=np.int32([tokens[-1:]]), cache=cache, index=np.array(index, "i4"))
        cache = step["cache"]
        tokens.append(int(step["logits"].argmax()))
    return tokens


def main(text_file, prompt="The history of the city begins", name="distilbert/distilgpt2"):
    lm, tokenizer = load(name)
    generator = Generator(lm)
    samples = generator.samples(tokenizer.encode(pathlib.Path(text_file).read_text("utf-8")).ids)
    qmodel = quantize.prepare(
        generator, samples, signature=["prefill", "decode"], activation_bits="dynamic"
    )
    print(quantize.export(qmodel, "generator.tflite"))
    print(tokenizer.decode(generate("generator.tflite", tokenizer.encode(prompt).ids, 40)))


if __name__ == "__main__":
    main(*sys.argv[1:])
