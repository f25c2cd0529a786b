"""The cells of the support table, and the job that earns a cell its mark."""

import itertools
from typing import NamedTuple

from helpers.jobs import ENGINE, EVERYTHING
from helpers.layouts import LAYOUTS, OVERLAPS, PRECISIONS

# Flags and quirks.
CPU_KERNELS = {
    "repeating": (f"{ENGINE} --deterministic-mode", ""),
    "jittering": (ENGINE, "noisy_attention_backward"),
}
GPU_KERNELS = {
    "Transformer Engine": ("--transformer-impl transformer_engine", ""),
    "Transformer Engine, deterministic": ("--transformer-impl transformer_engine --sdc-deterministic", ""),
    "Megatron's own": ("--transformer-impl local", ""),
}
FAULTY_RANK = 1


class Cell(NamedTuple):
    layout: str
    kernels: str
    precision: str

    def __str__(self):
        return " / ".join(self)

    def run(self, train, healthy_steps, flags=""):
        """Audited on every step. After the healthy steps comes a fault, to show that the checks are live."""
        layout, (kernels, quirks) = LAYOUTS[self.layout], (CPU_KERNELS | GPU_KERNELS)[self.kernels]
        last = healthy_steps + 1
        fault = "layer=all,module=self_attention.linear_qkv,phase=input_grad,mode=permanent,pattern=noise:4"
        return train(
            f"{OVERLAPS} {layout.flags} {PRECISIONS[self.precision]} {kernels} --train-iters {last + 1} "
            f"{EVERYTHING} --sdc-microbatches any {flags}",
            ranks=layout.ranks,
            steps=last,
            faults=[f"rank={FAULTY_RANK},step={last},{fault}"],
            quirks=quirks,
        )

    def assert_passed(self, job, healthy_steps):
        job.assert_exit(86)
        assert job.first_strikes == [(FAULTY_RANK, healthy_steps + 1)]
        assert [text for text in job.notices if "switched off" in text] == []
        assert job.checks["layer_audit"] > healthy_steps
        verdict = (healthy_steps + 1, "hardware", [FAULTY_RANK], "stop")
        if self.layout in ("DP2", "PP2 interleaved x DP2"):
            # Two replicas of single ranks cannot outvote each other.
            verdict = (healthy_steps + 1, "inconclusive", [0, FAULTY_RANK], "stop")
        assert job.outcomes == [verdict], job.incidents


def cells(kernels):
    every = itertools.starmap(Cell, itertools.product(LAYOUTS, kernels, PRECISIONS))
    # The engine has no attention for these packs in FP32, and their lengths do not fit FP8.
    return [cell for cell in every if "packed" not in cell.layout or cell.precision in ("BF16", "FP16")]


def support_table(marks):
    """As Markdown, from each cell's mark."""
    rows = [["Layout", "Kernels", *PRECISIONS], ["---"] * (2 + len(PRECISIONS))]
    for row in dict.fromkeys(cell[:2] for cell in marks):
        rows.append([*row, *(marks.get(Cell(*row, precision), "not run") for precision in PRECISIONS)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
