"""Calls of the attention ops, their float64 answers, and ways to run every kernel on them.

A new dtype, width, head ratio, page size or kind of mask, or a softcap, costs a GPU run some
compiles. Lengths, layouts and the other settings cost none, so most tests vary those on one model.
"""

import contextlib
import functools
import itertools
import math
from typing import NamedTuple

import opkiln
import pytest
import torch
import torch.nn.functional as F
from support import (
    assert_near,
    assert_same_bits,
    assert_waits_for_producer,
    compiled_kernels,
    normal,
    relaid,
)

SLACK = 2  # A kernel may round the probabilities to the dtype of q.
FP8_LSE_SLACK = 8  # With fp8 queries, the tensor cores sum a score in about 13 bits.
GUARD = 1 << 16  # Elements on each side of a result, and bytes on each side of a workspace.
FP8 = torch.float8_e4m3fn
MARK = 96  # Fills the guards, and the results before a run.


# ---- Calls and their answers --------------------------------------------------------------------


class Model(NamedTuple):
    heads: int = 8
    kv_heads: int = 2
    d: int = 128
    dv: int = 128
    dtype: torch.dtype = torch.bfloat16
    page_size: int = 16
    fp8: bool = False  # Of the caches.
    latent: bool = False  # The values are the start of the keys.
    d_rope: int = 0  # The keys' last columns, which have a cache of their own.
    fp8_q: bool = False  # Then `dtype` is that of the output alone.


USUAL = Model()
LATENT = Model(16, 1, 576, 512, page_size=64, latent=True)


def visible_keys(sq, sk, *, causal, window=None, spans=None, **_):
    """[..., sq, sk], whatever the mask."""
    keys = torch.arange(sk)
    age = torch.arange(sk - sq, sk)[:, None] - keys
    visible = (age.abs() < (window or sq + sk)) & ((age >= 0) | (not causal))
    if spans is None:
        return visible
    return visible & (keys >= spans[..., :1]) & (keys < spans[..., 1:])


def exact_attention(q, k, v, *, sinks=None, scale=None, softcap=None, mask=None, **settings):
    """The output and lse of q[..., sq, heads, d] in float64."""
    (sq, heads, d), (sk, kv_heads, _) = q.shape[-3:], k.shape[-3:]
    q_scale, k_scale, v_scale = (
        torch.as_tensor(settings.get(f"{name}_scale", 1), dtype=torch.float64).reshape(-1, 1, 1)
        for name in "qkv"
    )
    groups = q.double().unflatten(-2, (kv_heads, heads // kv_heads))
    logits = torch.einsum("...qngd,...knd->...qngk", groups, k.double())
    logits *= q_scale * k_scale * (1 / math.sqrt(d) if scale is None else scale)
    logits = logits.flatten(-3, -2)
    if softcap and softcap < math.inf:
        logits = (logits / softcap).tanh() * softcap
    if mask is not None:
        bias = mask.double().log() if mask.dtype == torch.bool else mask.double()
        covered = min(mask.size(-1), sk)
        logits[..., sk - covered :] += bias[..., mask.size(-1) - covered :]
    visible = visible_keys(sq, sk, **settings)
    logits.masked_fill_(~visible[..., None, :], -math.inf)
    sink = torch.tensor(-math.inf) if sinks is None else sinks
    logits = torch.cat([logits, sink.double().expand(logits.shape[:-1])[..., None]], -1)
    lse = logits.logsumexp(-1)
    weights = logits.softmax(-1)[..., :-1].masked_fill(lse.isneginf()[..., None], 0)
    live = v.double().masked_fill(~visible.any(-2)[..., None, None], 0)
    output = torch.einsum(
        "...qngk,...knd->...qngd", weights.unflatten(-2, groups.shape[-3:-1]), live
    )
    return (output * v_scale).flatten(-3, -2), lse


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def bounds(lengths, first=0):
    return ints([*itertools.accumulate(lengths, initial=first)])


class Batch:
    """Random sequences, which a test may edit through q, k and v before it asks for `arguments`.

    The form is "dense", "packed", "paged", "decode", which is paged without q_offsets, or "sparse",
    where each sequence is one query and the keys that it names. `padding` counts rows of NaN before
    and after the sequences. The answers never pass through a page table.
    """

    def __init__(self, form, q_lens, kv_lens, model=USUAL, padding=(0, 0)):
        self.form, self.q_lens, self.kv_lens = form, q_lens, kv_lens
        self.model, self.padding = model, padding
        ops = {
            "dense": opkiln.attention,
            "packed": opkiln.varlen_attention,
            "sparse": opkiln.sparse_attention,
        }
        self.op = ops.get(form, opkiln.paged_attention)
        self.q = normal(sum(q_lens), model.heads, model.d, dtype=model.dtype)
        self.k = normal(sum(kv_lens), model.kv_heads, model.d, dtype=model.dtype)
        self.v = normal(sum(kv_lens), model.kv_heads, model.dv, dtype=model.dtype)
        if model.fp8:
            self.k, self.v = (rows.to(FP8).to(model.dtype) for rows in (self.k, self.v))
        if model.fp8_q:
            self.q = self.q.to(FP8).to(model.dtype)
        if model.latent:
            self.v = self.k[..., : model.dv]

    def sequences(self):
        parts = self.q.split(self.q_lens), self.k.split(self.kv_lens), self.v.split(self.kv_lens)
        return list(zip(*parts, strict=True))

    def page_counts(self):
        return [math.ceil(length / self.model.page_size) for length in self.kv_lens]

    def arguments(self):
        if self.form == "dense":
            q = self.q.unflatten(0, (len(self.q_lens), self.q_lens[0]))
            k, v = (t.unflatten(0, (len(q), self.kv_lens[0])) for t in (self.k, self.v))
            return {"q": q, "k": k, "v": v}
        given = {"q": self._padded(self.q)}
        if self.model.fp8_q:
            given["q"] = given["q"].to(FP8)
            given["out_dtype"] = None if self.model.dtype == torch.bfloat16 else self.model.dtype
        if self.form == "sparse":
            return given | self._slots()
        if self.form != "decode":
            given["q_offsets"] = bounds(self.q_lens, self.padding[0])
        if self.form != "packed":
            return given | self._pages()
        kv_offsets = bounds(self.kv_lens, self.padding[0])
        return given | {
            "k": self._padded(self.k),
            "v": self._padded(self.v),
            "kv_offsets": kv_offsets,
        }

    def exact(self, **settings):
        settings.setdefault("causal", self.op is opkiln.paged_attention)
        if self.form == "dense":
            return exact_attention(**self.arguments(), **settings)
        before, after = (
            (self.q.new_zeros(rows, *self.q.shape[1:]), self.k[:0], self.v[:0])
            for rows in self.padding
        )
        parts, first = [], 0
        for q, k, v in (before, *self.sequences(), after):
            own = {
                name: each[first : first + len(q)] if len(each) > 1 else each
                for name, each in settings.items()
                if name in ("spans", "mask")
            }
            parts.append(exact_attention(q, k, v, **settings | own))
            first += len(q)
        return tuple(map(torch.cat, zip(*parts, strict=True)))

    def query_shape(self):
        """The leading axes of q, spans and a whole mask."""
        if self.form == "dense":
            return len(self.q_lens), self.q_lens[0]
        return (len(self.q) + sum(self.padding),)

    def rows_outside(self, *sequences):
        """Selects, along the first axis of a result, the sequences but those given."""
        kept = torch.tensor([index not in sequences for index in range(len(self.q_lens))])
        if self.form == "dense":
            return kept
        return F.pad(kept.repeat_interleave(ints(self.q_lens)), self.padding)

    def _padded(self, rows):
        return F.pad(rows, (0, 0, 0, 0, *self.padding), value=math.nan)

    def _pages(self):
        """Shuffled pages. Dead slots are NaN, and dead entries lie outside the cache."""
        size, counts, lens = self.model.page_size, self.page_counts(), ints(self.kv_lens)
        places = torch.arange(max(counts) + 2)
        table = torch.where(places % 2 == 0, -1, 2**30).repeat(len(counts), 1)
        # The first and last pages stay dead, as those are where a clamped entry leads.
        table[places < ints(counts)[:, None]] = torch.randperm(sum(counts)) + 1
        owners, keys = (torch.arange(max(self.kv_lens)) < lens[:, None]).nonzero().T
        slots = table[owners, keys // size] * size + keys % size
        return {"page_table": table.int(), "kv_lens": lens} | self._caches(sum(counts) + 2, slots)

    def _slots(self):
        """Shuffled slots. Dead ones end every other row, and lie all over the rest."""
        size, width = self.model.page_size, max(self.kv_lens)
        pages = len(self.k) // size + 3
        # The first and last slots stay dead, as those are where a clamped one leads.
        slots = torch.randperm(pages * size - 2)[: len(self.k)] + 1
        order = torch.rand(len(self.q), width).argsort()
        order[::2] = torch.arange(width)
        table = ints([-1, pages * size, 2**31 - 1, -(2**31)])[order % 4]
        table[order < ints(self.kv_lens)[:, None]] = slots.int()
        return {"slots": table} | self._caches(pages, slots)

    def _caches(self, pages, slots):
        """Caches of NaN, but for the keys and values in these slots."""
        model = self.model

        def cache_of(rows):
            cache = rows.new_full((pages, model.page_size, *rows.shape[1:]), math.nan)
            cache.flatten(0, 1)[slots] = rows
            return cache.to(FP8) if model.fp8 else cache

        k, rope = self.k.split([model.d - model.d_rope, model.d_rope], -1)
        given = {"k_cache": cache_of(k)}
        given["v_cache"] = given["k_cache"][..., : model.dv] if model.latent else cache_of(self.v)
        return given | ({"k_rope_cache": cache_of(rope)} if model.d_rope else {})


def with_flat_table(batch, arguments):
    counts, table = batch.page_counts(), arguments["page_table"]
    live = table[torch.arange(table.size(1)) < ints(counts)[:, None]]
    flat = F.pad(live, (3, 0), value=-1)
    return arguments | {"page_table": flat, "page_offsets": bounds(counts, 3)}


# Lengths on both sides of the edges of tiles, pages and the most queries that count as decoding.
MIXED = [1, 200, 0, 8, 9, 65, 3, 1], [700, 260, 5, 8, 300, 65, 0, 33]
SPECULATIVE = [4, 8, 1, 0, 5, 2], [513, 8, 17, 40, 3, 256]
DECODE = [1] * 6, [0, 1, 17, 1500, 256, 15]
SCENES = {
    "dense prefill": ("dense", [150] * 2, [333] * 2),
    "dense decode": ("dense", [2] * 3, [530] * 3),
    "packed mixed": ("packed", *MIXED),
    "packed speculative": ("packed", *SPECULATIVE),
    "paged mixed": ("paged", *MIXED),
    "paged speculative": ("paged", *SPECULATIVE),
    "paged decode": ("decode", *DECODE),
}


def scenes(*forms):
    """Runs a test with a `batch` for each scene of these forms, or of all."""
    names = [name for name in SCENES if not forms or name.startswith(forms)]
    return pytest.mark.parametrize("batch", names, indirect=True)


# ---- Running every kernel -----------------------------------------------------------------------


def guarded(like, layout):
    """A view laid out as `relaid` would, and the marked memory around it."""
    model = relaid(like, **layout)
    memory = like.new_full((model.untyped_storage().nbytes() // like.itemsize + 2 * GUARD,), MARK)
    return memory.as_strided(like.shape, model.stride(), GUARD + model.storage_offset()), memory


class Stage:
    """One call with guarded results and a guarded, dirty workspace, for each kernel in turn."""

    def __init__(self, op, arguments, layouts=({}, {})):
        inferred = op.infer(**arguments)
        fakes = inferred if arguments.get("return_lse") else (inferred,)
        blanks = [torch.empty(each.shape, dtype=getattr(torch, each.dtype)) for each in fakes]
        self.out, self.memories = zip(*map(guarded, blanks, layouts), strict=True)
        self.arguments = arguments | {"out": self.out}
        self.kernels = compiled_kernels(op, **self.arguments)

    def prepare(self, kernel):
        """Returns a function that runs the kernel."""
        for memory in self.memories:
            memory.fill_(MARK)
        size = kernel.workspace_size(**self.arguments)
        self.around_workspace = torch.full((size + 2 * GUARD,), MARK, dtype=torch.uint8)
        workspace = self.around_workspace[GUARD:-GUARD].fill_(0xFF)
        kernel.initialize_workspace(**self.arguments, workspace=workspace)
        return functools.partial(kernel.run, **self.arguments, workspace=workspace)

    def collect(self):
        """Takes the last run's results, once it is clear that the run wrote nothing else."""
        results = tuple(view.clone() for view in self.out)
        for view, memory in zip(self.out, self.memories, strict=True):
            view.fill_(MARK)
            assert memory.eq(MARK).all().item(), f"wrote outside the result of shape {view.shape}"
        guards = torch.cat([self.around_workspace[:GUARD], self.around_workspace[-GUARD:]])
        assert guards.eq(MARK).all().item(), "wrote outside the workspace"
        return results


def for_each_kernel(kernels, test):
    """Goes on after a failure, so that one run names every kernel at fault."""
    failures = []
    for kernel in kernels:
        try:
            test(kernel)
        except AssertionError as error:
            failures.append(f"{kernel.metadata.name}: {error}")
        except Exception as error:
            pytest.fail("\n".join([*failures, f"{kernel.metadata.name}: {error!r}"]))
    if failures:
        pytest.fail("\n".join(failures))


@contextlib.contextmanager
def noting(what):
    try:
        yield
    except AssertionError as error:
        raise AssertionError(f"{what}: {error}") from None


def assert_right(results, answers, rows=slice(None), lse_slack=SLACK):
    slacks = {"output": SLACK, "lse": lse_slack}
    for (name, slack), result, answer in zip(slacks.items(), results, answers, strict=False):
        with noting(name):
            assert_near(result[rows], answer[rows], slack)


def hold(batch, arguments=None, *, rows=slice(None), layouts=({}, {}), return_lse=True, **settings):
    """Every kernel gets `rows` of the batch right. `arguments` are another form of its own."""
    answers = batch.exact(**settings)
    given = (arguments or batch.arguments()) | settings | {"return_lse": return_lse}
    stage = Stage(batch.op, given, layouts)
    lse_slack = FP8_LSE_SLACK if batch.model.fp8_q else SLACK
    words = [f"{name}={getattr(each, 'shape', each)}" for name, each in settings.items()]

    def test(kernel):
        stage.prepare(kernel)()
        with noting(", ".join([batch.form, *words])):
            assert_right(stage.collect(), answers, rows, lse_slack)

    for_each_kernel(stage.kernels, test)


def assert_batch_invariant(model, *, with_spans=False, **settings):
    """An invariant kernel gives a query the same bits in decode and in any prefill."""
    batch = Batch("paged", [5, 450, 70], [300, 450, 70], model)
    batch.k *= torch.linspace(0.1, 6, len(batch.k))[:, None, None]  # so that the peaks move
    whole = batch.arguments() | settings
    if with_spans:
        whole["spans"] = torch.randint(200, (len(batch.q), 2), dtype=torch.int32) * ints([1, 2])
        whole["spans"][:, 1] += 120

    def last_of_the_second(queries, keys):
        rows = slice(5 + keys - queries, 5 + keys)
        alone = {"page_table": whole["page_table"][1:2], "kv_lens": ints([keys])}
        alone |= {name: whole[name][rows] for name in whole.keys() & {"q", "spans"}}
        return rows, whole | alone | {"q_offsets": bounds([queries], 0)}

    def test(kernel):
        general = kernel.metadata.name.endswith("_general")
        expected = kernel.run(**whole) if general else opkiln.paged_attention(**whole)
        for queries, keys in [(1, 450), (1, 257), (3, 130), (200, 333)]:
            rows, part = last_of_the_second(queries, keys)
            assert_same_bits(kernel.run(**part), expected[rows], f"{queries} over {keys}")

    with opkiln.options(batch_invariant=True):
        for_each_kernel(compiled_kernels(opkiln.paged_attention, **whole), test)


def assert_every_kernel_waits(op, arguments, name, shape, view=lambda x: x):
    """`view` turns what the previous kernel writes into the argument `name`."""

    def test(kernel):
        with noting(f"read {name} early"):
            assert_waits_for_producer(lambda x: kernel.run(**arguments | {name: view(x)}), *shape)

    for_each_kernel(compiled_kernels(op, **arguments), test)


class RisingPair:
    """Two neighbours in x that, as int32, are below and above every valid index.

    They act as the least and the greatest index. NaN, which x holds until it is written, acts as
    the greatest in both places.
    """

    def __init__(self):
        self.first = None

    def __call__(self, x):
        words = x.view(torch.int32)
        if self.first is None:
            self.first = int(((words[:-1] < 0) & (words[1:] > 0)).nonzero()[0])
        return words[self.first : self.first + 2]


# ---- Refusals -----------------------------------------------------------------------------------


def fake(*shape, dtype="bfloat16"):
    return opkiln.fake(shape, dtype)


def indices(*shape):
    return fake(*shape, dtype="int32")


def assert_refuses(op, arguments, message):
    with pytest.raises(opkiln.ArgumentError, match=rf"^\[{op.name}\] .*{message}"):
        op.infer(**arguments)
