"""The docs' table of ops: `python -m quantize.kernels.listing > docs/ops.md`."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator

from quantize.ir.expressions import ELEMENTWISE
from quantize.kernels import KERNELS, LOWERINGS, Kernel
from quantize.targets import TARGETS

_PAGE = """\
# Supported ops

This page is written by `python -m quantize.kernels.listing` from the kernel table.

## TensorFlow ops

These become integer kernels, alone or fused with their neighbours:

{lowered}

Arithmetic is recognised by what it computes, in any spelling: hard-swish, swish, GELU, ELU, leaky
ReLU, PReLU, softmax, batch norm, dilated convolution and upsampling by repetition. Any other
function of one tensor becomes a LOOKUP, a table of its 256 results. It may also contain:

{looked_up}

[Fourier transforms, complex numbers and computed indices](audio.md) become these ops first.

Ops that read only weights and shapes are computed at export, whatever they are. `prepare` lists
everything else in one error; see [float islands](targets.md#float-islands).

## Kernels

The target columns give the activation widths that each has. A layer whose kernel lacks the wanted
width runs at the other one. The tolerance is how many integer levels LiteRT's built-in kernel
may be from the simulation, on the same integer inputs, before `export` refuses the file.

| Kernel | Output range | {targets} | Packed 4-bit weights | Tolerance at 8, 16 bits |
|---|---|{rules}---|---|
{rows}

IDENTITY and FAKE_QUANT write no operator. LOOKUP writes CAST, ADD and GATHER, and FROM_INTEGER
writes QUANTIZE or CAST.

## Forms that a runtime gets wrong

`export` writes each of these in another way that gives the same values, so a file may hold
operators that the plan does not. Where there is no other way, or open sizes prevent it, the file
needs the release that fixed the defect, and the report says so.

| Target | Defect | Written instead | Fixed in |
|---|---|---|---|
{defects}
"""


def _names(ops: Iterable[str]) -> str:
    return textwrap.fill(", ".join(sorted(ops)) + ".", 100)


def _row(kernel: Kernel) -> str:
    widths = [", ".join(map(str, kernel.widths(target))) or "no" for target in TARGETS]
    packed = [
        f"{name}: {', '.join(f'A{bits}' for bits in target.packed_weights[kernel.name])}"
        for name, target in TARGETS.items()
        if kernel.name in target.packed_weights
    ]
    cells = [
        kernel.name,
        kernel.rule.value,
        *widths,
        "; ".join(packed),
        ", ".join(map(str, kernel.tolerance)),
    ]
    return f"| {' | '.join(cells)} |"


def _defects() -> Iterator[str]:
    for name, target in TARGETS.items():
        for defect in target.defects:
            instead = (defect.rewrite or "").replace("_", " ")
            yield f"| {name} | {defect.description} | {instead} | {defect.fixed_in or ''} |"


def markdown() -> str:
    integer = sorted(
        n for n, k in KERNELS.items() if k.bits and "FLOAT" not in n and n != "DEQUANTIZE"
    )
    return _PAGE.format(
        lowered=_names(LOWERINGS),
        looked_up=_names(ELEMENTWISE.keys() - LOWERINGS.keys()),
        targets=" | ".join(TARGETS),
        defects="\n".join(_defects()),
        rules="---|" * len(TARGETS),
        rows="\n".join(_row(KERNELS[name]) for name in integer),
    )


if __name__ == "__main__":
    print(markdown(), end="")
