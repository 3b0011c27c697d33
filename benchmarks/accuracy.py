"""Measures how much each quantizer changes a model, from its file in the LiteRT interpreter.

python -m benchmarks.accuracy --aeq_python=VENV/bin/python

VENV holds ai-edge-quantizer. The peers' files and the trained nets are kept in --cache.
"""

from __future__ import annotations

import argparse
import dataclasses
import pathlib
import subprocess
import sys
import tempfile

import numpy as np
from ai_edge_litert.interpreter import Interpreter

import quantize
from benchmarks.accuracy_models import CLASSIFIERS, UPSCALERS, Case

ROOT = pathlib.Path(__file__).resolve().parents[1]
SCHEMES = {"W8A8": {}, "W4A8": {"weight_bits": 4}, "W8A16": {"activation_bits": 16}}


@dataclasses.dataclass(frozen=True, order=True)
class Result:
    loss: float  # The percentage of predictions that changed, or the decibels of PSNR lost.
    score: float  # Top-1 or PSNR.
    size: int


def run_file(path: pathlib.Path, x: np.ndarray) -> np.ndarray:
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    scale, zero_point = source["quantization"]
    if scale:
        limits = np.iinfo(source["dtype"])
        x = np.clip(np.round(x / scale) + zero_point, limits.min, limits.max)
    rows = []
    for sample in x.astype(source["dtype"]):
        interpreter.set_tensor(source["index"], sample.reshape(source["shape"]))
        interpreter.invoke()
        rows.append(interpreter.get_tensor(result["index"]).ravel())
    scale, zero_point = result["quantization"]
    return (np.array(rows, np.float32) - zero_point) * (scale or 1)


def score(case: Case, outputs: np.ndarray) -> float:
    if case.y.ndim == 1:
        return 100 * np.mean(outputs.argmax(1) == case.y)
    return -10 * np.log10(np.mean((outputs.clip(0, 1).reshape(case.y.shape) - case.y) ** 2))


def judge(case: Case, exact: np.ndarray, outputs: np.ndarray, size: int) -> Result:
    if case.y.ndim == 1:
        loss = 100 * np.mean(outputs.argmax(1) != exact.argmax(1))
    else:
        loss = score(case, exact) - score(case, outputs)
    return Result(loss, score(case, outputs), size)


def run_peers(case: Case, folder: pathlib.Path, flags: argparse.Namespace) -> None:
    """Fills a model's folder with the float results, and each peer's file and results."""
    folder.mkdir(exist_ok=True)
    if not (folder / "float.npy").exists():
        np.save(folder / "float.npy", case.predict(case.x))
    tools = {"converter": (sys.executable, flags.models), "ai-edge-quantizer": (flags.aeq_python,)}
    for tool, (python, *arguments) in tools.items():
        if python and not (log := folder / f"{tool}.log").exists():
            command = [python, "-m", "benchmarks.accuracy_peers", tool, folder, *arguments]
            log.write_bytes(subprocess.run(command, cwd=ROOT, capture_output=True).stderr)
    for path in sorted(folder.glob("W*.tflite")):
        if not path.with_suffix(".npy").exists():
            try:
                np.save(path.with_suffix(".npy"), run_file(path, case.x))
            except (RuntimeError, ValueError) as error:
                print(f"{path} does not run: {error}", file=sys.stderr)


def compare(
    case: Case, folder: pathlib.Path, scheme: str, effort: str
) -> tuple[Result, dict[str, Result]]:
    exact = np.load(folder / "float.npy")
    options = {**case.options, **SCHEMES[scheme], "effort": effort}
    with tempfile.TemporaryDirectory() as scratch:
        path = pathlib.Path(scratch, "model.tflite")
        quantize.export(quantize.prepare(case.model, case.calibration, **options), path)
        ours = judge(case, exact, run_file(path, case.x), path.stat().st_size)
    peers = {
        path.suffixes[0][1:]: judge(
            case, exact, np.load(path), path.with_suffix(".tflite").stat().st_size
        )
        for path in sorted(folder.glob(f"{scheme}.*.npy"))
    }
    return ours, peers


def main() -> None:
    loaders = {**CLASSIFIERS, **UPSCALERS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--aeq_python", help="a Python that has ai-edge-quantizer")
    parser.add_argument("--models", type=pathlib.Path, default=ROOT.parent / "shared/models")
    parser.add_argument("--cache", type=pathlib.Path, default="~/.cache/quantize/accuracy")
    parser.add_argument("--only", nargs="+", choices=loaders, default=list(loaders))
    parser.add_argument("--schemes", nargs="*", choices=SCHEMES, default=list(SCHEMES))
    parser.add_argument("--effort", choices=["best", "fast"], default="best")
    flags = parser.parse_args()
    flags.cache, flags.models = flags.cache.expanduser().resolve(), flags.models.resolve()
    flags.cache.mkdir(parents=True, exist_ok=True)

    print("Loss is the percentage of predictions that changed, or the decibels of PSNR lost.\n")
    print("| Model | Widths | Loss | Peers' loss | Top-1 or PSNR: float, ours, best peer | Bytes |")
    print("|---|---|---|---|---|---|")
    losses: dict[str, list[tuple[float, float]]] = {}
    for name in flags.only:
        case, folder = loaders[name](flags.models, flags.cache), flags.cache / name
        run_peers(case, folder, flags)
        for scheme in ("W8A8", "W4A8" if name in CLASSIFIERS else "W8A16"):
            if scheme not in flags.schemes:
                continue
            ours, peers = compare(case, folder, scheme, flags.effort)
            shown = [ours, *sorted(peers.values())[:1]]
            scores = [score(case, np.load(folder / "float.npy")), *(r.score for r in shown)]
            digits = 2 if name in CLASSIFIERS else 3
            cells = [
                f"{name} | {scheme} | {ours.loss:.{digits}f}",
                ", ".join(f"{tool} {r.loss:.{digits}f}" for tool, r in peers.items()) or "no file",
                ", ".join(f"{value:.2f}" for value in scores),
                " against ".join(f"{r.size:,}" for r in shown),
            ]
            print("|", " | ".join(cells), "|", flush=True)
            # Where the peer changes nothing there is no ratio; the table shows who is worse.
            if peers and name in CLASSIFIERS and shown[1].loss:
                one = 100 / len(case.x)  # A share of zero would make the mean zero.
                losses.setdefault(scheme, []).append((max(ours.loss, one), shown[1].loss))
    for scheme, pairs in losses.items():
        mine, theirs = np.exp(np.log(pairs).mean(0))
        print(
            f"\n{scheme}, geometric mean over the {len(pairs)} classifiers that a peer converts "
            f"and changes: {mine:.2f}% against {theirs:.2f}% for the best peer on each, "
            f"a ratio of {mine / theirs:.2f}."
        )


if __name__ == "__main__":
    main()
