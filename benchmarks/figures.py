"""Reads the tables of docs/performance.md, and derives the README's figures from them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PERFORMANCE = ROOT / "docs" / "performance.md"
README = ROOT / "README.md"
CHART = ROOT / "docs" / "speed.svg"


class Row(NamedTuple):
    """One comparison, with its times in microseconds as the page spells them."""

    section: str
    table: str  # The heading of its first column.
    label: str
    ours: str
    peer: str
    speedup: float


class Family(NamedTuple):
    name: str
    peer: str
    pattern: str  # Sought in "section | table | label".


# A row belongs to the first that matches. One that says "The same" goes with the row before it.
FAMILIES = [
    Family("A model's decode step", "a PyTorch graph", r"^A decode step"),
    Family("Norms", "eager or Inductor", r"^Norms"),
    Family("Matmul and elementwise", "cuBLAS, Inductor", r"^Matmul"),
    Family("Prefill attention", "cuDNN", r"^Attention \| Prefill"),
    Family("Paged decode attention", "dense cuDNN", r"^Attention \| Paged decode"),
    Family("Attention over an fp8 cache", "our bfloat16 cache", r"\| fp8 cache"),
    Family("Latent attention", "eager PyTorch", r"\| Latent"),
    Family("Windowed attention", "FlexAttention", r"\| Two-sided window"),
    Family("Masks, wide heads, sparse keys", "our plain call", r"\| Beside a plain call"),
    Family("The sparse indexer", "Inductor", r"\| Indexer"),
    Family("Linear attention", "flash-linear-attention, vLLM", r"^Recurrences"),
    Family("fp8 matmul", "torch._scaled_mm", r"\| `(scaled_matmul|fp8_linear)`"),
    Family("4-bit linear", "bfloat16 cuBLAS", r"\| `(int4|fp4)_linear`"),
    Family("Experts", "torch._grouped_mm", r"^Experts"),
    Family("Quantising and routing", "Inductor", r"^fp8 and 4 bits"),
    Family("Row formulas", "eager or Inductor", r"^Formulas \| Formula"),
    Family("top_k", "torch.topk", r"^Formulas \| `top_k`"),
    Family("Sampling", "a sort in PyTorch", r"\| `sample`"),
    Family("Softmax and gates", "eager or Inductor", r"^Sampling"),
]
# It times teaching examples, not the library's kernels.
UNCHARTED = "The tutorial's kernels"

# The README's words for each of its rows, with the row's section and label.
HEADLINES = [
    ("A decode step of Llama-3.1-8B, batch 1", "A decode step", "Llama-3.1-8B, 1"),
    ("Causal attention, 4 × 4096, 32/8 heads of 128", "Attention", "4 × 4096"),
    ("Linear 16 × 6144 × 4096", "Matmul and elementwise", "`linear` 16 × 6144 × 4096"),
    ("Linear 4096 × 4096 × 4096", "Matmul and elementwise", "`linear` 4096 × 4096 × 4096"),
]


def number(cell: str) -> float:
    return float(cell.replace(",", ""))


def read_rows(page: str) -> Iterator[Row]:
    """The rows that have both our time and a peer's."""
    section = ""
    for paragraph in page.split("\n\n"):
        if paragraph.startswith("## "):
            section = paragraph.splitlines()[0].removeprefix("## ")
        if not paragraph.startswith("|"):
            continue
        head, _, *body = (
            [cell.strip() for cell in line.split("|")[1:-1]] for line in paragraph.splitlines()
        )
        for cells in body:
            named = dict(zip(head, cells, strict=True))
            ours, peer = named.get("opkiln, µs"), named.get("Peer, µs")
            if ours and peer:
                # The page's own ratio is from the times before they were rounded.
                speedup = named.get("Speed-up") or number(peer) / number(ours)
                yield Row(section, head[0], cells[0], ours, peer, float(speedup))


def speedups(page: str) -> dict[Family, list[float]]:
    """Every row, so that the chart cannot flatter by what it leaves out."""
    found: dict[Family, list[float]] = {family: [] for family in FAMILIES}
    family = None
    for row in read_rows(page):
        if row.section == UNCHARTED:
            continue
        path = f"{row.section} | {row.table} | {row.label}"
        if not row.label.startswith("The same"):
            family = next((each for each in FAMILIES if re.search(each.pattern, path)), None)
        if family is None:
            raise ValueError(f"no entry of FAMILIES takes the row {path}")
        found[family].append(row.speedup)
    if empty := [family.name for family, values in found.items() if not values]:
        raise ValueError(f"{PERFORMANCE.name} has no row for {', '.join(empty)}")
    return found


def description(page: str) -> str:
    """All that the chart plots, as text. The chart carries it, so that drift shows undrawn."""
    return " ".join(
        f"{family.name}, beside {family.peer}: {', '.join(f'{each:.2f}' for each in values)}."
        for family, values in speedups(page).items()
    )


def headline_table(page: str) -> str:
    lines = ["| Work, in bfloat16 | opkiln | Best of PyTorch |", "|---|---|---|"]
    for words, section, label in HEADLINES:
        rows = [row for row in read_rows(page) if (row.section, row.label) == (section, label)]
        if len(rows) != 1:
            raise ValueError(f"{section} has {len(rows)} rows named {label}, expected one")
        lines.append(f"| {words} | {rows[0].ours} µs | {rows[0].peer} µs |")
    return "\n".join(lines)


def refreshed_readme(readme: str, page: str) -> str:
    before, mark, rest = readme.partition("<!-- `make docs` writes this table. -->\n")
    if not mark:
        raise ValueError("the README has lost the comment before its table of figures")
    return before + mark + headline_table(page) + rest[rest.index("\n\n") :]
