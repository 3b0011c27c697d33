"""Compares our files for pretrained language models with other tools'.

python -m benchmarks.generation [--models=distilgpt2,smollm2] [--files=ours-int4] [--folder=DIR]

It needs what examples/text_generation.py needs, and ai-edge-quantizer. Each file has `prefill` and
`decode`, and is written by a process of its own, whose peak memory includes the float model. It
then reads the first half of unseen passages with `prefill`, and the rest with `decode`, on one
thread. Files that are in the folder already are not written again.
"""

from __future__ import annotations

import json
import pathlib
import resource
import subprocess
import sys
import tempfile
import time
from typing import Any

import numpy as np
from absl import flags

from graph_transforms import commands

TEXT = pathlib.Path(__file__).resolve().parents[2] / "shared/models/text/passages.txt"
MODELS = {"distilgpt2": "distilbert/distilgpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
SIGNATURES = ["prefill", "decode"]
OURS = {"ours-dynamic": {}, "ours-int4": {"weight_bits": 4, "block_size": 32}}
RECIPES = {"ai-edge-quantizer-dynamic": "wi8", "ai-edge-quantizer-int4": "wi4b32"}
FILES = ["float", "converter-dynamic", *RECIPES, *OURS]
REFERENCE = "reference.npz"
_CALIBRATION_LINES = 256


def _peak_gb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def _converted(generator: Any, is_quantized: bool) -> bytes:
    import tensorflow as tf

    generator.tracked = [variable.value for variable in generator.lm.weights]
    del generator.lm  # Saving a Keras model's own functions would take long, and add nothing.
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(generator, folder, {n: getattr(generator, n) for n in SIGNATURES})
        converter = tf.lite.TFLiteConverter.from_saved_model(folder, SIGNATURES)
        converter.optimizations = [tf.lite.Optimize.DEFAULT] if is_quantized else []
        return bytes(converter.convert())


def write(path: pathlib.Path, text: str, samples: int, passages: int) -> dict[str, float]:
    """Writes the file that the path's last two parts name. Returns what that cost."""
    if path.stem in RECIPES:
        from ai_edge_quantizer import quantizer, recipe

        start, tool = time.perf_counter(), quantizer.Quantizer(str(path.with_stem("float")))
        tool.load_quantization_recipe(getattr(recipe, f"dynamic_{RECIPES[path.stem]}_afp32")())
        path.write_bytes(tool.quantize().quantized_model)
        return {"seconds": time.perf_counter() - start}

    import quantize
    from examples import text_generation

    lm, tokenizer = text_generation.load(MODELS[path.parent.name])
    generator, costs = text_generation.Generator(lm), {}
    lines = pathlib.Path(text).read_text("utf-8").splitlines(keepends=True)
    seen, unseen = lines[:_CALIBRATION_LINES], lines[_CALIBRATION_LINES:]
    if path.name == REFERENCE:
        tokens = tokenizer.encode("".join(unseen)).ids[: passages * generator.length]
        ids = np.int32(tokens).reshape(passages, -1)
        logits = lm({"token_ids": ids, "padding_mask": np.ones_like(ids)})
        np.savez(path, ids=ids, logits=logits[:, generator.length // 2 : -1])
        return {}
    if path.stem in OURS:
        data = generator.samples(tokenizer.encode("".join(seen)).ids, samples)
        start, options = time.perf_counter(), OURS[path.stem] | {"activation_bits": "dynamic"}
        qmodel = quantize.prepare(generator, data, signature=SIGNATURES, **options)
        costs["prepare_gb"] = _peak_gb()
        quantize.export(qmodel, path, allow_inaccurate=True)
    else:
        start = time.perf_counter()
        path.write_bytes(_converted(generator, path.stem != "float"))
    return costs | {"seconds": time.perf_counter() - start}


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def measure(path: pathlib.Path) -> list[str]:
    """Returns the disagreement, the perplexity, the KL divergence, and the two speeds."""
    from ai_edge_litert.interpreter import Interpreter

    with np.load(path.with_name(REFERENCE)) as reference:
        passages, exact = reference["ids"], _log_softmax(reference["logits"])
    first = passages.shape[1] // 2
    logits, prompts, steps = [], [], []
    with commands.silenced_stderr():
        interpreter = Interpreter(str(path), num_threads=1)
        prefill, decode = map(interpreter.get_signature_runner, SIGNATURES)
        for ids in passages[:, None]:
            start = time.perf_counter()
            cache = prefill(token_ids=np.where(np.arange(ids.size) < first, ids, 0))["cache"]
            prompts.append(time.perf_counter() - start)
            for i in range(first, ids.size - 1):
                start = time.perf_counter()
                step = decode(token_ids=ids[:, i : i + 1], cache=cache, index=np.array(i, "i4"))
                steps.append(time.perf_counter() - start)
                cache = step["cache"]
                logits.append(step["logits"])
    actual = _log_softmax(np.reshape(logits, exact.shape))
    following = passages[:, first + 1 :, None]
    own, usual = (np.exp(-np.take_along_axis(p, following, -1).mean()) for p in (actual, exact))
    return [
        f"{np.mean(actual.argmax(-1) != exact.argmax(-1)):.1%}",
        f"{own:.2f} ({own - usual:+.2f})",
        f"{np.sum(np.exp(exact) * (exact - actual), -1).mean():.4f}",
        f"{1 / np.median(steps):.1f}",
        f"{min(prompts) * 1e3:.0f}",
    ]


def _written(path: pathlib.Path, values: flags.FlagValues) -> dict[str, float] | None:
    """Returns what writing a file cost, or None if the tool failed."""
    record = path.with_suffix(".json")
    if path.stem in RECIPES and _written(path.with_stem("float"), values) is None:
        return None
    if not (record.exists() and path.exists()):
        passed = [values[name].serialize() for name in ("text", "samples", "passages")]
        command = [sys.executable, "-m", "benchmarks.generation", f"--write={path}", *passed]
        with path.with_suffix(".log").open("w") as log:
            if subprocess.run(command, stdout=log, stderr=log, check=False).returncode:
                return None
    return dict(json.loads(record.read_text()))


def compare(model: str, folder: pathlib.Path, values: flags.FlagValues) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if _written(folder / REFERENCE, values) is None:
        raise commands.UsageError((folder / REFERENCE).with_suffix(".log").read_text()[-2000:])
    for name in values.files:
        path = folder / f"{name}.tflite"
        if (costs := _written(path, values)) is None:
            print(f"| {model} | {name} | fails |", flush=True)
            continue
        memory = " / ".join(f"{costs[k]:.1f}" for k in ("prepare_gb", "peak_gb") if k in costs)
        cells = [f"{path.stat().st_size / 1e6:.1f}", *measure(path), f"{costs['seconds']:.0f}"]
        print(f"| {' | '.join([model, name, *cells, memory])} |", flush=True)


def main() -> int:
    values = flags.FlagValues()
    flags.DEFINE_list("models", ["distilgpt2"], f"Any of {', '.join(MODELS)}.", flag_values=values)
    flags.DEFINE_list("files", FILES, "The rows to make.", flag_values=values)
    flags.DEFINE_string("folder", None, "Keeps the files, and the logs of their making.", values)
    flags.DEFINE_string("text", str(TEXT), "English passages, one a line.", values)
    flags.DEFINE_integer("samples", 32, "Prompts to calibrate on.", flag_values=values)
    flags.DEFINE_integer("passages", 8, "Each gives 63 tokens to judge by.", flag_values=values)
    flags.DEFINE_string("write", None, "Writes this one file, as a child process.", values)

    def run(_: list[str]) -> None:
        if values.write:
            path = pathlib.Path(values.write)
            costs = write(path, values.text, values.samples, values.passages)
            path.with_suffix(".json").write_text(json.dumps(costs | {"peak_gb": _peak_gb()}))
            return
        print(
            "| Model | File | MB | Next token differs | Perplexity | KL divergence | Tokens a "
            "second | Prefill, ms | Seconds to convert | Peak GB (`prepare` / in all) |"
        )
        print("|---|---|" + "--:|" * 8)
        with tempfile.TemporaryDirectory() as scratch:
            for model in values.models:
                compare(model, pathlib.Path(values.folder or scratch, model), values)

    return commands.run(run, values, __doc__)


if __name__ == "__main__":
    sys.exit(main())
