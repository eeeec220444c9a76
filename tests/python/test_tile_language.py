"""Each part of the tile language, in Hopper's form and in sm_80's."""

import itertools
import re

import opkiln
import pytest
import torch
from support import assert_near, assert_same_bits, normal, relaid

NUMBERS = itertools.count()


def define(signature, body, *, before="", **options):
    second = ", Shared& shared" if "struct Shared" in before else ""
    second += ", Predecessor& predecessor" if "predecessor." in body else ""
    source = (
        f"using namespace tile;\n{before}\n"
        f"TILE_DEVICE void kernel(const Arguments& p{second}) {{\n{body}\n}}\n"
    )
    options = {"threads": 128, "grid": 1} | options
    return opkiln.define(f"tiles_{next(NUMBERS)}{signature}", source=source, **options)


def assert_refused(words, body, **options):
    op = define("(a: half[m, n]) -> (c: a[m, n])", body, **options)
    a = opkiln.fake((64, 64), "bfloat16")
    with pytest.raises(RuntimeError, match=f"static assertion failed.*{words}"):
        op.kernels(a, target="sm_90")[0].compile(a, target="sm_90")


def size_of(tile):
    return [int(size) for size in re.findall(r"\d+", tile)[:2]]


def small_integers(*shape):
    """Their sums and products are exact in any order, and in every dtype that a tile can have."""
    return torch.randint(-4, 5, shape).float()


@pytest.fixture(params=[False, True], ids=["native", "sm80"])
def portable(request):
    return request.param


@pytest.fixture
def run(device):
    """Runs an op on a GPU. Without one it only compiles the op, and then skips the test."""

    def call(op, *tensors):
        if device.type == "cuda":
            return op(*tensors)
        assert op.kernels(*tensors, target="sm_90")[0].compile(*tensors, target="sm_90").cubin
        return pytest.skip("compiled, but runs on a GPU only")

    return call


@pytest.mark.parametrize(
    ("tile", "threads"),
    [
        ("RowTile<1, 1000>", 96),
        ("RowTile<2, 520>", 128),
        ("RowTile<37, 50>", 64),
        ("MmaTile<128, 64>", 128),
        ("MmaTile<128, 48>", 256),
        ("MmaTile<32, 80>", 96),
    ],
)
@pytest.mark.parametrize("layout", [{}, {"gaps": [3, 0], "offset": 1}], ids=["aligned", "odd"])
def test_maps_reductions_and_broadcasts(run, tile, threads, layout):
    op = define(
        "(x: float[m, n], u: x[m], v: x[n]) -> "
        "(y: float32[m, n], by_row: float32[m], by_column: float32[n])",
        f"""
        using Tile = {tile};
        const Tile x = load<Tile>(p.x, 0, 0, -64);
        const auto place = [](int row, int column, float x) {{ return x + row - 2 * column; }};
        const Tile zeroed = load<Tile>(p.x, 0, 0);
        const auto u = load<Tile::PerRow>(p.u);
        store(p.y, map_at(place, x) * u - load<Tile::PerColumn>(p.v) / 2, 0, 0);
        store(p.by_row, row_sum(zeroed) + row_max(x) + row_min(0 - x * 2), 0);
        store(p.by_column, column_sum(zeroed) + column_max(x) + column_min(0 - x * 2), 0);
        """,
        threads=threads,
    )
    rows, columns = size_of(tile)
    m, n = max(rows - 3, 1), columns // 8 * 8 - 8
    x, u, v = relaid(normal(m, n), **layout), normal(m), normal(n)
    results = run(op, x, u, v)
    x, u, v = x.double(), u.double(), v.double()
    placed = x + torch.arange(m)[:, None] - 2 * torch.arange(n)
    sums = (x.sum(axis) - x.amax(axis) for axis in (1, 0))
    assert_near(results, (placed * u[:, None] - v / 2, *sums))


@pytest.mark.parametrize("left", ["shared.a", "transposed(shared.a)", "load<Tile>(shared.a)"])
@pytest.mark.parametrize("right", ["shared.b", "transposed(shared.b)"])
def test_products_of_each_kind_of_operand(run, portable, left, right):
    op = define(
        "(a: half[m, m], b: a[m, m]) -> (c: float32[m, m])",
        f"""
        using Tile = MmaTile<128, 128>;
        copy(shared.a, p.a, 0, 0);
        store(shared.b, load<RowTile<128, 128>>(p.b, 0, 0));
        Tile sums(1);
        mma(sums, {left}, {right});
        store(p.c, sums, 0, 0);
        """,
        before="struct Shared { SharedTile<a_type, 128, 128> a, b; };",
        threads=128 if right == "shared.b" else 256,
        portable=portable,
    )
    a, b = normal(2, 120, 120, dtype=torch.float16)
    result = run(op, a, b)
    a, b = (
        t.double().T if "transposed" in how else t.double() for t, how in ((a, left), (b, right))
    )
    assert_near(result, 1 + a @ b)


def test_a_product_may_run_while_the_next_stage_is_awaited(run, portable):
    op = define(
        "(a: half[batch, m, k]) -> (c: float32[batch, m, m])",
        """
        Consumer rows(shared.rows);
        for (const int batch : each_index(p.batch)) {
          MmaTile<64, 64> sums(0);
          for (int k = 0; k < p.k; k += 64) {
            const auto& a = rows.wait();
            start_mma(sums, a, transposed(a));
            finish_mma<1>();
            if (k > 0) rows.release();
          }
          finish_mma(sums);
          rows.release();
          store(p.c(batch, whole, whole), sums, 0, 0);
        }
        """,
        before="""
        struct Shared { Pipeline<SharedTile<a_type, 64, 64>, 3> rows; };
        TILE_DEVICE void produce(const Arguments& p, Shared& shared) {
          Producer rows(shared.rows);
          for (const int batch : each_index(p.batch)) {
            for (int k = 0; k < p.k; k += 64) rows.push(p.a(batch, whole, whole), 0, k);
          }
        }
        """,
        tiles={"a": "m"},
        grid=3,
        portable=portable,
    )
    a = normal(7, 50, 456)
    assert_near(run(op, a), a.double() @ a.double().mT)


def test_an_index_outside_a_tensor_reads_zeros_and_writes_nothing(run):
    op = define(
        "(table: float[rows, n], ids: index[count]) -> (y: table[count, n], first: table[count])",
        """
        const auto id = p.ids.get(blockIdx.x);
        store(p.y(blockIdx.x, whole), load<RowTile<1, n>::PerColumn>(p.table(id, whole)), 0);
        p.first.set(p.table.get(id, 0), blockIdx.x);
        """,
        static=["n"],
        grid="count + 5",
    )
    table, ids = normal(9, 40), torch.tensor([3, -1, 8, 9, 2**32 + 1, 0])
    results = run(op, table, ids)
    rows = torch.where(((ids >= 0) & (ids < 9))[:, None], table[ids.clamp(0, 8)], 0)
    assert_same_bits(results, (rows, rows[:, 0].contiguous()))


def test_float8_rounds_as_pytorch_does(run):
    op = define(
        "(x: float32[n]) -> (narrow: float8_e4m3fn[n], wide: float32[n])",
        """
        const int i = blockIdx.x * block_threads + threadIdx.x;
        p.narrow.set(p.x.get(i), i);
        p.wide.set(p.narrow.get(i), i);
        """,
        grid="ceil(n / 128)",
    )
    x = normal(4000, dtype=torch.float32) * 2 ** torch.linspace(-12, 10, 4000)
    _, wide = run(op, x)
    assert torch.equal(wide, x.clamp(-448, 448).to(torch.float8_e4m3fn).float())


def test_blocks_of_a_cooperative_kernel_see_each_others_writes(run):
    op = define(
        "(x: float32[n]) -> (y: x[n])",
        """
        float value = p.x.get(blockIdx.x);
        for (int round = 0; round < 5; ++round) {
          p.y.set(value, blockIdx.x);
          sync_grid(p);
          value = p.y.get((blockIdx.x + 1) % p.n);
          sync_grid(p);
        }
        p.y.set(value, blockIdx.x);
        """,
        grid="n",
        cooperative=True,
    )
    x = normal(100, dtype=torch.float32)
    for _ in range(2):
        assert_same_bits(run(op, x), x.roll(-5))


@pytest.mark.parametrize("columns", [1000, 2048])
def test_columns_of_a_wide_tile_reduce_in_little_shared_memory(run, columns):
    op = define(
        "(x: float[m, n]) -> (y: float32[n])",
        f"store(p.y, -column_sum(load<RowTile<8, {columns}>>(p.x, 0, 0)), 0);",
        threads=256,
    )
    x = normal(7, columns)
    # sm_80 has no more than 48 KiB of static shared memory.
    assert op.kernels(x, target="sm_80")[0].compile(x, target="sm_80").cubin
    assert_near(run(op, x), -x.double().sum(0))


def test_a_reduction_that_does_not_fit_beside_the_struct_is_refused(gpu):
    op = define(
        "(x: float[m, n]) -> (y: float32[n])",
        "store(p.y, column_sum(load<RowTile<8, 256>>(p.x, 0, 0)), 0);",
        before="struct Shared { char filling[shared_limit - 1024]; };",
    )
    with pytest.raises(ValueError, match=r"shared memory beside \d+ static"):
        op(normal(8, 256).cuda())


def test_maps_and_schedulers_keep_within_their_ranges(run):
    op = define(
        "(mut x: float32[m, n]) -> (y: x[m])",
        """
        map_at([&](int row, int column, float one) { p.x.set(one, row, column); return one; },
               RowTile<3, 20>(1));
        for (const int row : each_index(-p.m)) p.x.set(2, row, 0);
        for (const int row : each_index(p.m)) p.y.set(row, row);
        """,
    )
    x, expected = torch.zeros(8, 64), torch.zeros(8, 64)
    expected[:3, :20] = 1
    assert_same_bits((run(op, x), x), (torch.arange(8.0), expected))


# ---- Scans --------------------------------------------------------------------------------------

# Rows within a warp, over several, and sharing one; runs of each kind; both layouts of an MmaTile.
EACH_LAYOUT = pytest.mark.parametrize(
    ("tile", "threads"),
    [
        ("RowTile<2, 1100>", 128),
        ("RowTile<37, 50>", 64),
        ("RowTile<5, 203, 64, 1>", 192),
        ("MmaTile<128, 48>", 128),
        ("MmaTile<32, 80>", 96),
    ],
)


@EACH_LAYOUT
@pytest.mark.parametrize(("direction", "axis"), [("row", 1), ("column", 0)])
def test_scans_of_a_tile(run, portable, tile, threads, direction, axis):
    op = define(
        "(x: float32[m, n]) -> (sums: x[m, n], filled: x[m, n])",
        f"""
        const auto x = load<{tile}>(p.x, 0, 0);
        store(p.sums, {direction}_cumsum(x), 0, 0);
        const auto latest = [](float before, float x) {{ return x != 0 ? x : before; }};
        store(p.filled, scan_{direction}s(x, 0, latest), 0, 0);
        """,
        threads=threads,
        portable=portable,
    )
    x = small_integers(*size_of(tile)) * (torch.rand(size_of(tile)) < 0.2) + 0
    latest = (x != 0).cumsum(axis).mul(x != 0).cummax(axis).indices
    assert_same_bits(run(op, x), (x.cumsum(axis), x.gather(axis, latest)))


@EACH_LAYOUT
def test_scans_of_vectors(run, portable, tile, threads):
    op = define(
        "(u: float32[m], v: u[n]) -> (down: u[m], along: u[n])",
        f"""
        store(p.down, column_cumsum(load<{tile}::PerRow>(p.u)), 0);
        store(p.along, row_cumsum(load<{tile}::PerColumn>(p.v)), 0);
        """,
        threads=threads,
        portable=portable,
    )
    u, v = (small_integers(size) for size in size_of(tile))
    assert_same_bits(run(op, u, v), (u.cumsum(0), v.cumsum(0)))


# ---- Moves between layouts ----------------------------------------------------------------------


@pytest.mark.parametrize(
    ("source", "move", "threads"),
    [
        ("RowTile<64, 64>", "convert<MmaTile<64, 64>>", 128),
        ("MmaTile<128, 80>", "convert<RowTile<128, 80>>", 256),
        ("RowTile<3, 2500>", "convert<RowTile<3, 2500, 128, 4>>", 128),
        ("MmaTile<64, 128>", "transpose<MmaTile<128, 64>>", 128),
        ("RowTile<37, 50>", "transpose<RowTile<50, 37>>", 64),
        # These stay within warps.
        ("MmaTile<128, 32>", "transpose<MmaTile<32, 128>>", 128),
        ("MmaTile<16, 96>", "transpose<MmaTile<96, 16>>", 96),
        ("MmaTile<32, 48>", "transpose<MmaTile<48, 32>>", 32),
    ],
)
def test_a_tile_keeps_its_bits_in_another_layout(run, portable, source, move, threads):
    op = define(
        "(x: float32[m, n], like: x[rows, columns]) -> (y: x[rows, columns])",
        f"store(p.y, {move}(load<{source}>(p.x, 0, 0)), 0, 0);",
        threads=threads,
        portable=portable,
    )
    x = normal(*size_of(source), dtype=torch.float32)
    expected = x.T.contiguous() if move.startswith("transpose") else x
    assert_same_bits(run(op, x, expected), expected)


@pytest.mark.parametrize("tile", ["MmaTile<64, 64>", "MmaTile<16, 16>", "RowTile<50, 50>"])
def test_vectors_move_between_rows_and_columns(run, portable, tile):
    op = define(
        "(u: float32[n], v: u[n]) -> (y: u[n, n])",
        f"""
        using Tile = {tile};
        using Other = RowTile<Tile::rows, Tile::columns, 2>;
        const auto u = transpose<Tile::PerColumn>(load<Tile::PerRow>(p.u));
        const auto v = transpose<Other::PerRow>(load<Tile::PerColumn>(p.v));
        store(p.y, convert<Tile::PerRow>(v) - u, 0, 0);
        """,
        portable=portable,
    )
    u, v = normal(2, size_of(tile)[0], dtype=torch.float32)
    assert_same_bits(run(op, u, v), v[:, None] - u)


# ---- Packed tiles and places ---------------------------------------------------------------------

EACH_ELEMENT = [torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn]
ANY_ELEMENT = "bfloat16|float16|float32|float8_e4m3fn"


@pytest.mark.parametrize("element", EACH_ELEMENT, ids=str)
@pytest.mark.parametrize(("run_length", "n"), [(8, 112), (8, 109), (2, 110), (1, 109)])
def test_packed_rows_are_gathered_bit_for_bit(run, portable, element, run_length, n):
    op = define(
        f"(x: {ANY_ELEMENT}[m, n], ids: index[m]) -> (y: x[m, n], wide: float32[m, n])",
        f"""
        using Tile = RowTile<19, 120, 8, {run_length}>;
        const auto ids = locate<Tile::PerRow>(p.ids, 0);
        const auto x = load_packed(locate_rows<Tile>(p.x, ids, 0));
        store(p.y, x, 0, 0);
        store(p.wide, x, 0, 0);
        """,
        portable=portable,
    )
    bits, ids = torch.randint(256, (19, n * element.itemsize)).byte(), torch.randperm(19)
    y, wide = run(op, bits.view(element), ids)
    assert_same_bits(y, bits[ids].view(element))
    torch.testing.assert_close(wide, y.float(), rtol=0, atol=0, equal_nan=True)


def test_a_kernel_may_find_its_places_before_it_waits(run, portable):
    op = define(
        "(x: float[m, n], ids: index[m], scale: x[m], mut y: x[rows, n]) -> (copy: x[m, n])",
        """
        using Tile = RowTile<8, 64, 16, 4>;
        const auto x = locate<Tile>(p.x, 0, 0).with_rows_inside();
        const auto scale = locate<Tile::PerRow>(p.scale, 0);
        const auto ids = locate<Tile::PerRow>(p.ids, 0);
        const auto copy = locate<Tile>(p.copy, 0, 0);
        prefetch_tile(x);
        predecessor.wait();
        store(copy, load_packed(x));
        store_map(locate_rows<Tile>(p.y, ids, 0), fn::multiply, load(x), load(scale).value());
        """,
        portable=portable,
    )
    x, scale, y = small_integers(8, 56), small_integers(8), torch.zeros(6, 56)
    ids = torch.tensor([4, -1, 0, 6, 2**32 + 1, 5, 2, -(2**32) + 3])
    expected = y.clone()
    expected[[4, 0, 5, 2]] = (x * scale[:, None])[[0, 2, 5, 6]]
    assert_same_bits((run(op, x, ids, scale, y), y), (x, expected))


# ---- Shared tiles of other elements, and small products -----------------------------------------


@pytest.mark.parametrize("element", [torch.float32, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("n", [144, 141], ids=["aligned", "odd"])
def test_shared_tiles_of_other_elements(run, portable, element, n):
    op = define(
        f"(x: {ANY_ELEMENT}[m, n]) -> (y: x[m, n], flipped: float32[n, m])",
        """
        copy(shared.x, p.x, 0, 0);
        store(shared.x, 2 * load<MmaTile<16, 32>>(shared.x, 8, 112), 8, 112);
        store(shared.x, -load<RowTile<3, 5>>(shared.x, 1, 2), 1, 2);
        store(p.y, load<RowTile<24, 160>>(shared.x), 0, 0);
        store(p.flipped, load<RowTile<160, 24>>(transposed(shared.x)), 0, 0);
        """,
        before="struct Shared { SharedTile<x_type, 24, 160> x; };",
        portable=portable,
    )
    x = small_integers(22, n)
    y, flipped = run(op, x.to(element))
    x[8:, 112:] *= 2
    x[1:4, 2:7] *= -1
    assert torch.equal(y.float(), x)
    assert torch.equal(flipped, x.T)


@pytest.mark.parametrize("element", [torch.float32, torch.float8_e4m3fn], ids=str)
def test_pipelines_of_other_elements(run, portable, element):
    op = define(
        f"(x: {ANY_ELEMENT}[m, n]) -> (y: float32[m, n])",
        """
        Consumer tiles(shared.tiles);
        for (int row = 0; row < p.m; row += 64) {
          store(p.y, load<MmaTile<64, 192>>(tiles.wait()), row, 0);
          tiles.release();
        }
        """,
        before="""
        struct Shared { Pipeline<SharedTile<x_type, 64, 192>, 2> tiles; };
        TILE_DEVICE void produce(const Arguments& p, Shared& shared) {
          Producer tiles(shared.tiles);
          for (int row = 0; row < p.m; row += 64) tiles.push(p.x, row, 0);
        }
        """,
        tiles={"x": "m"},
        portable=portable,
    )
    x = normal(150, 176, dtype=element)
    assert_same_bits(run(op, x), x.float())


def assert_multiplies(run, element, m, n, left, right, **options):
    """With a depth of 160. A side that is read through transposed() is stored transposed."""
    flips = ["transposed" in side for side in (left, right)]
    a_size, b_size = (
        f"160, {m}" if flips[0] else f"{m}, 160",
        f"{n}, 160" if flips[1] else f"160, {n}",
    )
    op = define(
        f"(a: {ANY_ELEMENT}[i, j], b: a[k, l], c: float32[m, n]) -> (d: c[m, n])",
        f"""
        using Left = MmaTile<{m}, 160>;
        copy(shared.a, p.a, 0, 0);
        copy(shared.b, p.b, 0, 0);
        auto sums = load<MmaTile<{m}, {n}>>(p.c, 0, 0);
        mma(sums, {left}, {right});
        store(p.d, sums, 0, 0);
        """,
        before=f"""
        struct Shared {{ SharedTile<a_type, {a_size}> a; SharedTile<a_type, {b_size}> b; }};
        """,
        **options,
    )
    a, b, c = small_integers(m, 160), small_integers(160, n), small_integers(m, n)
    sides = (
        (t.T if flip else t).contiguous().to(element) for t, flip in zip((a, b), flips, strict=True)
    )
    assert torch.equal(run(op, *sides, c), c + a @ b)


@pytest.mark.parametrize("element", [torch.float32, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize(
    ("m", "left", "right"),
    [
        (64, "shared.a", "transposed(shared.b)"),
        (64, "load<Left>(shared.a)", "shared.b"),
        (16, "transposed(shared.a)", "shared.b"),
    ],
)
def test_products_of_other_elements(run, portable, element, m, left, right):
    assert_multiplies(run, element, m, 48, left, right, portable=portable)


@pytest.mark.parametrize(
    ("m", "n", "threads", "left", "right"),
    [
        (16, 128, 128, "shared.a", "transposed(shared.b)"),
        (16, 80, 96, "transposed(shared.a)", "shared.b"),
        (48, 32, 256, "shared.a", "shared.b"),
        (16, 48, 32, "load<Left>(shared.a)", "shared.b"),
        (32, 48, 64, "load<Left>(shared.a)", "transposed(shared.b)"),
    ],
)
def test_products_of_few_rows(run, portable, m, n, threads, left, right):
    assert_multiplies(run, torch.bfloat16, m, n, left, right, threads=threads, portable=portable)


def test_a_chunk_of_the_gated_delta_rule(run, portable):
    """Decays, a triangular solve and a state in registers, as linear attention joins them."""
    op = define(
        "(k: half[t, d], v: k[t, d], g: float32[t], beta: g[t]) -> (state: float32[d, d])",
        """
        using Tile = MmaTile<64, 64>;
        Tile state(0);
        for (int first = 0; first < p.t; first += 64) {
          copy(shared.k, p.k, first, 0);
          const auto beta = load<Tile::PerRow>(p.beta, first);
          const auto g = column_cumsum(load<Tile::PerRow>(p.g, first));
          const auto g_across = transpose<Tile::PerColumn>(g);
          const auto below = [](int i, int j, float x, float fall) {
            return j < i ? -x * fn::exp(fall) : 0;
          };
          Tile power = map_at(below, product(shared.k, transposed(shared.k)) * beta, g - g_across);

          // 1 / (1 - a) = (1 + a)(1 + a²)(1 + a⁴)..., which ends since a is strictly triangular.
          Tile inverse = map_at([](int i, int j, float) -> float { return i == j; }, power);
          for (int step = 0; step < 6; ++step) {
            store(shared.wide, power);
            mma(inverse, Tile(inverse), shared.wide);
            power = product(power, shared.wide);
          }

          const Tile k = load<Tile>(shared.k);
          store(shared.wide, state);
          const Tile known = product(k, shared.wide) * map(fn::exp, g);
          store(shared.wide, beta * (load<Tile>(p.v, first, 0) - known));
          store(shared.wide, product(inverse, shared.wide));
          const auto last = row_min(Tile(0) + g_across);
          state *= map(fn::exp, last);
          mma(state, transpose<Tile>(k * map(fn::exp, last - g)), shared.wide);
        }
        store(p.state, state, 0, 0);
        """,
        before="struct Shared { SharedTile<k_type, 64, 64> k; SharedTile<float, 64, 64> wide; };",
        portable=portable,
    )
    k = torch.nn.functional.normalize(normal(100, 64), dim=1)
    v, g, beta = normal(100, 64), -torch.rand(100) / 20, torch.rand(100)
    result = run(op, k, v, g, beta)
    state = torch.zeros(64, 64).double()
    for key, value, fall, rate in zip(k.double(), v.double(), g, beta, strict=True):
        state *= fall.exp()
        state += torch.outer(key, rate * (value - key @ state))
    # TF32 has the precision of float16, and each of several products rounds to it.
    assert_near(result.half(), state, slack=4)


@pytest.mark.parametrize("tile", ["RowTile<37, 50>", "RowTile<2, 520>", "MmaTile<64, 48>"])
def test_dots_with_vectors_that_pass_through_shared_memory(run, portable, tile):
    m, n = size_of(tile)
    op = define(
        "(x: float[m, n], u: x[n], w: x[m]) -> (by_row: float32[m], by_column: float32[n])",
        f"""
        using Tile = {tile};
        store(shared.u, load<Tile::PerColumn>(p.u));
        store(shared.w, load<Tile::PerRow>(p.w));
        sync_block();
        const Tile x = load<Tile>(transposed(transposed(p.x(whole, whole))), 0, 0);
        const auto u = load<Tile::PerColumn>(shared.u);
        const auto both = dots(x, u, u * u);
        store(p.by_row, both.of[0] - both.of[1], 0);
        store(p.by_column, dots(x, load<Tile::PerRow>(shared.w)).of[0], 0);
        """,
        before=f"struct Shared {{ SharedVector<{n}> u; SharedVector<{m}> w; }};",
        portable=portable,
    )
    x, u, w = small_integers(m, n), small_integers(n), small_integers(m)
    assert_same_bits(run(op, x, u, w), (x @ (u - u * u), w @ x))


def test_short_boxes_parts_of_operands_and_moves_by_one_warp(run, portable):
    op = define(
        "(a: half[m, k], b: a[n, k]) -> (c: a[n, m])",
        """
        Consumer ring(shared.ring);
        if (threadIdx.x < warp_size) {
          start_copy_by_warp(shared.a, p.a(whole, whole).first_rows(50), 0, 0);
          commit_copies();
          wait_for_copies<0>();
        }
        sync_block();
        const auto a = rounded<a_type>(columns_of<32, 32>(load<MmaTile<64, 64>>(shared.a)));
        MmaTile<64, 32> c(0);
        mma(c, a, transposed(columns_of<16, 32>(ring.wait())));
        ring.release();
        store_transposed(shared.c, c);
        sync_block();
        if (threadIdx.x < warp_size) store_by_warp(p.c(whole, whole), shared.c, 0, 0);
        """,
        before="""
        struct Shared {
          Pipeline<SharedTile<a_type, 32, 64>, 1> ring;
          SharedTile<a_type, 64, 64> a;
          SharedTile<a_type, 32, 64> c;
        };
        TILE_DEVICE void produce(const Arguments& p, Shared& shared) {
          Producer(shared.ring).push(p.b, 0, 0);
        }
        """,
        tiles={"b": "n by 32"},
        portable=portable,
    )
    a, b = small_integers(56, 64).half(), small_integers(30, 64).half()
    expected = (b[:, 16:48].float() @ a[:, 32:].float().T).half()
    expected[:, 50:] = 0
    assert torch.equal(run(op, a, b), expected)


# ---- Parts and clusters -------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("tile", "threads", "cluster"),
    [
        ("RowTile<20, 100, 8>", 64, 1),
        ("RowTile<3, 1000, 96>", 192, 1),
        ("MmaTile<32, 208>", 192, 1),
        ("ClusterTile<1, 5000>", 160, 8),
        ("ClusterTile<3, 700, 64, 2>", 128, 3),
    ],
)
def test_rows_are_reduced_in_turn_and_in_a_loop(run, portable, tile, threads, cluster):
    op = define(
        "(x: half[m, n]) -> (y: float32[m, n], sums: float32[m])",
        f"""
        using Tile = {tile};
        for (const int job : each_index(ceil_div(p.m, Tile::rows))) {{
          const auto x = load_packed<Tile>(p.x, job * Tile::rows, 0, -infinity);
          const auto peak = part_max(x, -100);
          const auto [peaks, sums] = gather_parts<Tile>(peak, part_sum(map(fn::exp, x - peak)));
          const auto top = part_max(peaks);
          const auto total = row_sum(sums * map(fn::exp, peaks - top));
          store(p.y, map(fn::exp, rematerialize(x, total) - top) / total, job * Tile::rows, 0);
          store(p.sums, row_sum(x) + row_max(x), job * Tile::rows);
        }}
        """,
        threads=threads,
        grid=2 * cluster,
        cluster=cluster,
        portable=portable,
    )
    rows, columns = size_of(tile)
    x = normal(7 * rows - 1, columns, deviation=2)
    exact = x.double()
    assert_near(run(op, x), (exact.softmax(1), exact.sum(1) + exact.amax(1)))


def test_blocks_of_a_cluster_see_each_others_writes(run, portable):
    op = define(
        "(x: float32[m, n]) -> (y: x[m, n])",
        """
        float value = p.x.get(cluster_index(), block_rank());
        for (int round = 0; round < 3; ++round) {
          p.y.set(value, cluster_index(), block_rank());
          sync_cluster();
          value = p.y.get(cluster_index(), (block_rank() + 1) % cluster_blocks);
          sync_cluster();
        }
        p.y.set(value, cluster_index(), block_rank());
        """,
        static=["n"],
        grid="m * n",
        cluster="n",
        portable=portable,
    )
    x = normal(5, 4, dtype=torch.float32)
    assert_same_bits(run(op, x), x.roll(-3, 1))


@pytest.mark.parametrize(
    ("before", "body", "words"),
    [
        ("", "row_cumsum(ClusterTile<1, 4096>(0));", "stays within a block"),
        ("", "convert<RowTile<1, 4096>>(ClusterTile<1, 4096>(0));", "stay where they are"),
        ("", "ClusterTile<16, 4096> x;", "at least a warp of each block"),
        (
            "struct Shared {}; TILE_DEVICE void produce(const Arguments&, Shared&) {}",
            "",
            "no cluster",
        ),
    ],
)
def test_misuse_of_a_cluster_is_refused_in_plain_words(before, body, words):
    assert_refused(words, body, before=before, cluster=2, grid=2)


# ---- Misuse -------------------------------------------------------------------------------------

SHARED = "struct Shared { SharedTile<a_type, 64, 128> a; };"


@pytest.mark.parametrize(
    ("before", "body", "words"),
    [
        ("", "MmaTile<40, 64> sums;", "a multiple of 16"),
        ("", "RowTile<256, 8>::PerRow(0).value();", "each thread has one element"),
        ("", "store(locate<RowTile<4, 8>>(p.c, 0, 0), RowTile<8, 8>(0));", "another kind of tile"),
        ("", "store(p.c, RowTile<4, 8>::PerRow(0), 0, 0);", "one index, not two"),
        ("", "RowTile<4, 64, 24> x;", "a power of two or whole warps"),
        ("", "RowTile<4, 64, 32, 3> x;", "1, 2, 4 or 8"),
        ("", "row_cumsum(RowTile<4, 64>::PerRow(0));", "column_cumsum"),
        ("", "column_cumsum(RowTile<4, 64>::PerColumn(0));", "row_cumsum"),
        ("", "convert<MmaTile<64, 32>>(RowTile<32, 64>(0));", "keeps the rows and the columns"),
        ("", "transpose<MmaTile<64, 32>>(RowTile<64, 32>(0));", "columns exchanged"),
        ("", "gather_parts<RowTile<1, 64>>(RowTile<1, 64>(0));", "one or two of Tile::PerRow"),
        (SHARED, "product(MmaTile<16, 64>(0), shared.a);", "SharedTile first"),
        (SHARED, "load<MmaTile<128, 64>>(shared.a, 0, 0);", "no larger than the shared tile"),
        ("struct Shared { SharedTile<int, 8, 8> a; };", "", "holds bfloat16, float16, float or"),
        ("", "RowTile<64, 64>(0) + MmaTile<64, 64>(0);", "do not fit together"),
        ("", "RowTile<4, 64>::PerRow(0) * MmaTile<64, 64>::PerColumn(0);", "from one Tile"),
        ("", "store(p.a, RowTile<4, 8>(0), 0, 0);", "mark it 'mut'"),
        ("", "p.a.get(0);", "one index for each axis"),
        ("", "load<RowTile<4, 8>>(p.a(0, whole), 0, 0);", "needs a matrix"),
        (SHARED, "product(shared.a, shared.a);", r"is transposed\(\) missing"),
        (SHARED, "load<MmaTile<64, 64>>(shared.a);", "same rows and columns"),
        (
            "struct Shared { SharedTile<float16, 64, 64> a; };",
            "copy(shared.a, p.a, 0, 0);",
            "convert",
        ),
        ("struct Shared { SharedTile<a_type, 512, 256> a; };", "", "larger than this GPU allows"),
        (
            "struct Shared { Pipeline<SharedTile<a_type, 64, 64>, 2> a; };",
            "",
            "needs 'void produce",
        ),
    ],
)
def test_misuse_is_refused_in_plain_words(before, body, words):
    assert_refused(words, body, before=before)
