"""Scores each output of a file against the float model's, over all samples."""

from __future__ import annotations

import dataclasses

import numpy as np

from quantize import progress
from quantize.analysis.scores import OutputScore, Scorer, SelectionScorer, labels_for
from quantize.analysis.selections import Matching, Rows, holds_boxes, random_tensors
from quantize.inspection.paired_runs import Batch, Execution, PairedRun
from quantize.ir.graph import LoweredGraph
from quantize.ir.ops import Tensor
from quantize.kernels import KERNELS
from quantize.sources.custom_ops import counted_outputs


def score_outputs(pair: PairedRun) -> tuple[tuple[OutputScore, ...], float]:
    """Returns each output's figures, and the median seconds of one run of the file."""
    reference, execution = pair.executor(), pair.execution()
    names, total = [port.name for port in pair.program.outputs], len(pair.samples)
    selections = {i: SelectionScorer(names[i], total) for i in pair.selections}
    scorers: dict[int, Scorer] = {}
    counted = counted_outputs(pair.program)
    with progress.bar("Comparing", total) as advance:
        for batch in pair.batches(np.arange(total)):
            results = _results(pair, execution, batch, reference.run(batch.inputs))
            for i, (count, rows) in counted.items():
                results[i][1][:, int(results[count][1].item()) * rows :] = 0
            _add_selections(pair, selections, results, len(batch.rows))
            plain = {i: both for i, both in enumerate(results) if i not in selections}
            if not scorers:
                shapes = [wanted.shape[1:] for wanted, _ in results]
                labels = labels_for(pair.samples.labels, names, shapes)
                sigmoids = _sigmoids(pair.lowered)
                for i, (first, _) in plain.items():
                    scorers[i] = Scorer(names[i], total, first, labels[i], sigmoids[i])
            for i, both in plain.items():
                scorers[i].add(*both, batch.rows)
            advance(len(batch.rows))
    random = random_tensors(pair.program.graph_def)
    scores = tuple(
        dataclasses.replace((scorers.get(i) or selections[i]).score(), is_random=y.tensor in random)
        for i, y in enumerate(pair.program.outputs)
    )
    return scores, float(np.median(execution.seconds))


def _results(pair: PairedRun, execution: Execution, batch: Batch, floats: list) -> list[Rows]:
    """Returns each output's float values and the file's. But for selections, a row is a sample."""
    size, results = batch.calls * pair.call_size, []
    codes = pair.run_file(execution, batch, pair.outputs)
    for i, (wanted, stored, parts) in enumerate(zip(map(np.asarray, floats), pair.outputs, codes)):
        if i in pair.selections:
            results.append((wanted, stored.decode(parts[0])))
            continue
        actual = stored.decode(pair.joined(pair.lowered.outputs[i].name, parts, wanted.shape))
        count = len(batch.rows)
        if pair.program.batch_size == 0 or wanted.shape[:1] != (size,):
            rows = 1 if wanted.size % size else size  # One result for all of a call's samples.
            shape = (rows, -1, *(wanted.shape[-1:] if wanted.size > rows else ()))
            wanted, actual = wanted.reshape(shape), actual.reshape(shape)
        results.append((wanted[:count], actual[:count]))
    return results


def _add_selections(
    pair: PairedRun, scorers: dict[int, SelectionScorer], results: list[Rows], samples: int
) -> None:
    """Boxes decide how the rows of their scores and classes pair up."""

    # A list whose length varies may happen to be as long as the batch.
    is_batch = [pair.file.open_shapes[y][:1] == (pair.call_size,) for y in pair.outputs]
    for i in scorers:
        is_batch[i] |= results[i][0].ndim == 3

    def matching(i: int) -> Matching:
        return Matching(*results[i], is_batch[i])

    boxes = [i for i in scorers if holds_boxes(results[i][0], is_batch[i])]
    key = min(boxes, key=lambda i: (results[i][0].shape[-1], -results[i][0].ndim), default=None)
    shared = None if key is None else matching(key)
    for i, scorer in scorers.items():
        follows = shared is not None and shared.fits(*results[i])
        own = shared if shared and follows else matching(i)
        scorer.add(*own.aligned(*results[i]), samples, None if follows and i != key else own)


def _sigmoids(lowered: LoweredGraph) -> list[bool]:
    """Says which outputs come from a sigmoid."""
    found: set[Tensor] = set()
    for op in lowered.ops:
        passes_on = KERNELS[op.kernel].keeps_range or op.kernel == "QUANTIZE"
        if op.kernel == "LOGISTIC" or (passes_on and not found.isdisjoint(op.tensors)):
            found.update(op.outputs)
    return [y in found for y in lowered.outputs]
