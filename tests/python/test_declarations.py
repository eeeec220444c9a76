"""The declaration form and formulas, through ops that a program defines."""

import json

import opkiln
import pytest
import torch
from opkiln import ArgumentError, fake
from support import assert_near, assert_same_bits, command, normal, relaid, run_python

HEAD = "template <class Real, class Team>\nTILE_PORTABLE void formula(const Arguments& p, "
SHIFT = f"""{HEAD}i64 row, Team team) {{
  const auto x = p.x.row(row);
  const Real centre = p.by == "mean" ? team.sum(p.n, [&](i64 i) {{ return x.get(i); }}) / p.n
                                     : team.max(p.n, [&](i64 i) {{ return x.get(i); }});
  team.each(p.n, [&](i64 i) {{
    p.y.set((x.get(i) - centre) * p.scale.get(0) + p.bias.get(i) + p.add[1], row, i);
  }});
  team.once([&] {{ p.centres.set(centre, row); }});
}}
"""
SHIFT_SIGNATURE = """(x: float[rows..., n], bias: float[n]?, *, by: text(mean|max) = "mean",
  scale: float32[one...] | number = 1, add: integers(>= 0) = [0, 0], out_dtype: dtype(float)?,
  return_centres: flag = false)
  -> (y: out_dtype|x[rows..., n] = x, centres: float32[rows...] if return_centres)"""
SCAN = f"""{HEAD}i64 sequence, Team team) {{
  const i64 slot = p.slots.get(sequence);
  team.each(p.n, [&](i64 i) {{ team.state[i] = p.states.get(slot, i); }});
  for (i64 t = 0; t < p.length; ++t) {{
    const auto x = p.x.row(sequence, t);
    const Real dot = team.sum(p.n, [&](i64 i) {{ return team.state[p.n - 1 - i] * x.get(i); }});
    team.each(p.n, [&](i64 i) {{ team.state[i] = team.state[i] / 2 + x.get(i); }});
    team.once([&] {{ p.y.set(dot, sequence, t); }});
  }}
  team.each(p.n, [&](i64 i) {{ p.states.set(team.state[i], slot, i); }});
}}
"""
TWO_PASSES = """using namespace tile;
using Rows = RowTile<1, n>;
TILE_DEVICE void kernel(const Arguments& p) {
  const Rows x = load<Rows>(p.x, blockIdx.x, 0);
  store(p.squares, x * x, blockIdx.x, 0);
  store(p.sums, row_sum(x), blockIdx.x);
}
struct Shared { float last; };
TILE_DEVICE void finish(const Arguments& p, Shared& shared) {
  if (threadIdx.x == 0) shared.last = p.sums.get(p.rows - 1);
  __syncthreads();
  store(p.y, load<Rows>(p.squares, blockIdx.x, 0) + shared.last, blockIdx.x, 0);
}
"""
EMPTY = "TILE_DEVICE void kernel(const Arguments& p) {}"


def shift(team=32):
    return opkiln.define(
        f"my_shift_{team}{SHIFT_SIGNATURE}", formula=SHIFT, tasks="rows", team=team, static="n"
    )


KERNEL = "  kernel a: k.cuh\n    threads: 32\n    grid: 1\n"


def define_file(folder, text, **sources):
    for name, source in sources.items():
        (folder / f"{name}.cuh").write_text(source)
    (folder / "mine.op").write_text(text)
    return opkiln.define(folder / "mine.op")


def compiled(op, *args, target="sm_90"):
    return [each.compile(*args, target=target) for each in op.kernels(*args, target=target)]


@pytest.mark.parametrize("team", [1, 4, 32, 96])
def test_a_formula_takes_every_kind_of_argument(team, dtype):
    op = shift(team)
    x = relaid(normal(3, 5, 2, 77, dtype=dtype), order=[2, 0, 3, 1], gaps=[1, 2, 3, 1], offset=1)
    bias, exact = normal(77), x.double()
    assert_near(op(x), exact - exact.mean(-1, keepdim=True))
    settings = {"by": "max", "add": [9, 3], "out_dtype": torch.float32, "return_centres": True}
    for scale in (0.5, torch.full((1, 1), 0.5)):
        y, centres = op(x, bias, scale=scale, **settings)
        assert y.dtype == torch.float32
        assert_near(y, (exact - exact.amax(-1, keepdim=True)) / 2 + bias.double() + 3)
        assert torch.equal(centres, x.amax(-1).float())
    assert op.check(x, bias, **settings).passed
    expected = op(x)
    assert_same_bits(op(x, out=x), expected)
    assert op(x[:0]).shape == (0, 5, 2, 77)


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_a_formula_compiles_in_no_size_or_layout(target):
    plain = fake((4, 64), "float16")
    huge = fake((3, 2**31, 7), "float16", strides=(2**40, 14, 2), align=2)
    keys = {each.key for x in (plain, huge) for each in compiled(shift(), x, target=target)}
    assert len(keys) == 1


@pytest.mark.parametrize(("batch", "n"), [(700, 45), (30, 9001)])
def test_a_task_may_be_a_sequence_that_updates_a_state(batch, n):
    op = opkiln.define(
        "my_scan(x: float[batch, length, n], slots: index[batch], mut states: float32[pool, n])"
        " -> (y: float32[batch, length])",
        formula=SCAN,
        tasks="batch",
        state="n",
    )
    x, states = normal(batch, 5, n), normal(batch + 100, n, dtype=torch.float32)
    slots = torch.randperm(batch + 100)[:batch]
    assert (op.plan(x, slots, states).workspace_size > 0) == (n > 8192)
    assert op.check(x, slots, states).passed
    expected, dots = states.double(), []
    for step in x.double().unbind(1):
        dots.append((expected[slots].flip(-1) * step).sum(-1))
        expected[slots] = expected[slots] / 2 + step
    assert_near(op(x, slots, states), torch.stack(dots, 1))
    assert_near(states, expected)


@pytest.mark.parametrize("team", [8, 32, 64])
def test_a_team_agrees_on_a_reduction_and_copies_between_dtypes(team):
    formula = f"""{HEAD}i64 row, Team team) {{
      const auto x = p.x.row(row);
      const auto is_large = [&](i64 i) {{ return x.get(i) > 0; }};
      const bool any = team.reduce(p.n, false, is_large, [](bool a, bool b) {{ return a || b; }});
      const Real peak = team.max(p.n, [&](i64 i) {{ return x.get(i); }});
      team.each(p.n, [&](i64 i) {{ p.peaks.set(any ? 1 : peak, row, i); }});
      team.copy(p.wide.row(row), x);
    }}"""
    op = opkiln.define(
        f"my_agreed_{team}(x: half[rows, n]) -> (peaks: x[rows, n], wide: float32[rows, n])",
        formula=formula,
        tasks="rows",
        team=team,
    )
    assert compiled(op, fake((2, 70), "float16"))
    x = torch.zeros(2, 70, dtype=torch.float16)
    x[0, ::2], x[1, 69] = -0.0, 3
    peaks, wide = op(x)
    assert peaks.tolist() == [[0] * 70, [1] * 70]
    assert len(peaks[0].signbit().unique()) == 1
    assert_same_bits(wide, x.float())


def test_an_integer_result_drops_the_fraction():
    stores = " ".join(f"p.{name}.set(p.x.get(i), i);" for name in "abc")
    op = opkiln.define(
        "my_whole(x: float32[n]) -> (a: int32[n], b: int64[n], c: bool[n])",
        formula=f"{HEAD}i64 i, Team) {{ {stores} }}",
        tasks="n",
        team=1,
    )
    x = torch.tensor([2.7, -2.7, 0.5, 0])
    assert [each.tolist() for each in op(x)] == [[2, -2, 0, 0]] * 2 + [[True, True, True, False]]
    assert op.check(x).passed


def test_a_number_is_copied_as_every_element(dtype):
    op = opkiln.define(
        "my_filled(x: float[rows, n], value: float[n] | number) -> y: x[rows, n]",
        formula=f"{HEAD}i64 row, Team team) {{ team.copy(p.y.row(row), p.value.row()); }}",
        tasks="rows",
    )
    assert op(normal(2, 300, dtype=dtype), 3.0).unique().tolist() == [3]


def test_a_formula_reads_every_float16():
    formula = f"{HEAD}i64 i, Team) {{ p.y.set(p.x.get(i), i); }}"
    op = opkiln.define(
        "my_widened(x: half[n]) -> y: float32[n]", formula=formula, tasks="n", team=1
    )
    x = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    assert torch.equal(op(x).isnan(), x.isnan())
    assert_same_bits(op(x)[~x.isnan()], x[~x.isnan()].float())


def test_the_reference_saturates_as_the_result_does():
    formula = f"{HEAD}i64 i, Team) {{ p.y.set(p.x.get(i) * 1e6F, i); }}"
    op = opkiln.define(
        "my_saturated(x: float32[n]) -> y: float8_e4m3fn[n]", formula=formula, tasks="n", team=1
    )
    assert op.check(torch.tensor([2, -2, 1e-5])).passed


@pytest.mark.parametrize(("indices", "tasks"), [("i64", "m, n"), ("i64, i64", "m")])
def test_a_formula_has_an_index_for_each_count_of_tasks(indices, tasks):
    formula = f"{HEAD}{indices}, Team) {{}}"
    op = opkiln.define("my_miscounted(mut x: float32[m, n])", formula=formula, tasks=tasks)
    with pytest.raises(opkiln.Error, match="one index for each result of the rule"):
        op(torch.ones(2, 3))


def test_any_name_and_default_survive_torch_compile():
    op = opkiln.define(
        'my_awkward(mut x: float32[n], bases: x[n], mode: text = "é")',
        formula=f"""{HEAD}i64 i, Team) {{
          p.x.set(p.bases.get(i) * (p.mode == "é" ? 2 : 3), i);
        }}""",
        tasks="n",
        team=1,
    )

    def step(x, y, ones):
        op(x, ones)
        op(y, ones, mode="e")

    x, y, ones = torch.ones(4), torch.ones(4), torch.ones(4)
    with torch.no_grad():
        torch.compile(step, fullgraph=True)(x, y, ones)
    assert (x.tolist(), y.tolist()) == ([2] * 4, [3] * 4)


def test_a_kernels_own_name_may_be_one_of_the_languages():
    source = "using namespace tile;\nTILE_DEVICE void kernel(const Arguments& p) {"
    op = opkiln.define(
        "my_shadowed(mut x: float32[n], transpose: flag = false)",
        source=f"{source} p.x.set(::transpose ? 1.0F : 2.0F, 0); }}",
        threads=32,
        grid=1,
    )
    assert compiled(op, fake((3,), "float32"))


def test_a_requirement_sees_the_dtype_of_a_result(tmp_path):
    op = define_file(
        tmp_path,
        """op my_narrow(x: float[n], *, to: dtype(float)?) -> y: to|x[n]
  require y_bytes <= x_bytes: y has {y_bytes} bytes, expected at most {x_bytes}
""",
    )
    assert op.infer(fake((3,), "float32"), to="float16").dtype == "float16"
    with pytest.raises(ArgumentError, match="y has 4 bytes, expected at most 2"):
        op.infer(fake((3,), "float16"), to="float32")


def test_a_reference_of_its_own_judges_the_formula():
    def define(reference):
        formula = f"{HEAD}i64 i, i64 j, Team team) {{ p.y.set(p.x.get(i, j) + 1, j, i); }}"
        return opkiln.define(
            "my_turned(x: int64[m, n]) -> (y: x[n, m])",
            formula=formula,
            tasks=("m", "n"),
            team=1,
            reference=reference,
        )

    x = torch.arange(35).view(5, 7)
    assert torch.equal(define(None)(x + 2**60), x.T + 2**60 + 1)
    assert define(lambda x: x.T + 1).check(x).passed
    assert "is 1, expected 2" in define(lambda x: x.T + 2).check(x).failure


def test_faults_of_a_formula_are_named():
    def define(body):
        formula = f"{HEAD}i64 i, Team team) {{\n{body}\n}}"
        return opkiln.define("my_faulty(x: float32[n]) -> y: x[n]", formula=formula, tasks="n")

    x = torch.ones(8)
    with pytest.raises(opkiln.Error, match=r"formula\.cuh.3.*missing"):
        define("missing();")(x.cpu())
    with pytest.raises(opkiln.Error, match="this tensor is an input"):
        define("p.x.set(1.0F, i);")(x)
    assert "[7] was never written" in define("if (i < 7) p.y.set(1.0F, i);").check(x).failure
    with pytest.raises(ArgumentError, match="tasks is missing"):
        opkiln.define("my_faulty(x: float32[n]) -> y: x[n]", formula="()")


def test_a_formula_needs_a_compiler_only_when_it_runs_on_the_cpu(monkeypatch, tmp_path):
    op = opkiln.define(f"my_uncompiled{SHIFT_SIGNATURE}", formula=SHIFT, tasks="rows")
    x = normal(2, 8).cpu()
    with opkiln.options(jit=False), pytest.raises(opkiln.Error, match="compiling is off"):
        op(x)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("OPKILN_CXX", str(tmp_path / "absent"))
    with pytest.raises(opkiln.Error, match=r"needs a C\+\+20 compiler.*absent.*OPKILN_CXX"):
        op(x)
    monkeypatch.delenv("OPKILN_CXX")
    assert op(x).shape == (2, 8)
    assert list(tmp_path.iterdir()) == []


def test_a_recorded_call_carries_its_formula(tmp_path):
    calls = tmp_path / "calls.jsonl"
    script = f"""
        import opkiln
        op = opkiln.define({"my_carried" + SHIFT_SIGNATURE!r}, formula={SHIFT!r}, tasks="rows")
        op.plan(opkiln.fake((4, 64), "float16"), by="max", target="cpu")
    """
    run_python(script, OPKILN_RECORD=calls)
    assert json.loads(calls.read_text())["definitions"]["op"]["version"] == 2
    command("check", calls, "--device", "cpu")


def test_a_file_gives_docs_rules_workloads_and_kernels(tmp_path):
    op = define_file(
        tmp_path,
        """# Takes every other column.
op my_pick(table: float[rows, n], ids: index[tokens],
           *, step: integer(>= 1) = 2)
    -> (y: table[tokens, picked])
  doc: Picks.
    A second line.
  about ids: The rows to take.
  static: n
  require floor(n / step) * step == n: table has {n} columns, expected a multiple of {step}
  derive picked: n / step
  require picked <= 1000: y has {picked} columns, expected at most 1000
  bytes: 2 * tokens * picked * table_bytes
  random ids: 1, rows - 1
  formula: formula.cuh
  tasks: tokens, picked
  team: 1
  workloads: rows=3, dtype=float16
  workload small: tokens=500, n=12, step=3, ids=int64
  kernel cuda_few, cuda_many: empty.cuh
    constant warps: 1 | 4
    threads: 32 * warps
    grid: tokens
    require picked <= 64: y has {picked} columns, needs at most 64
    estimate: warps + bytes / warps / 1000
""",
        formula=f"""{HEAD}i64 t, i64 i, Team) {{
          p.y.set(p.table.get(p.ids.get(t), i * p.step), t, i);
        }}""",
        empty=EMPTY,
    )
    assert op.__doc__.startswith("Picks.\nA second line.")
    inputs = op.inputs("small", device="cpu")
    assert (inputs["table"].dtype, inputs["ids"].dtype) == (torch.float16, torch.int64)
    assert set(inputs["ids"].tolist()) == {1, 2}
    assert torch.equal(op(**inputs), inputs["table"][inputs["ids"], ::3])
    assert op.roofline(**inputs).bytes == 2 * 500 * 4 * 2
    with pytest.raises(ArgumentError, match="table has 12 columns, expected a multiple of 5"):
        op(**inputs | {"step": 5})
    with pytest.raises(ArgumentError, match="y has 1001 columns, expected at most 1000"):
        op.infer(fake((3, 2002), "float16"), fake((1,), "int32"))

    def names(tokens, n=8):
        arguments = fake((3, n), "float16"), fake((tokens,), "int32")
        return [each.metadata.name for each in op.kernels(*arguments, target="sm_90")]

    assert names(1) == ["cuda_few", "cuda_many", "cuda_general"]
    assert names(500)[0] == "cuda_many"
    assert names(1, n=200) == ["cuda_general"]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("  statik: n", 'line 2: found "statik", expected an option of an op'),
        ("  about z: No.", 'line 2: .*has no parameter, result or axis "z"'),
        ("  workload small: n=big", 'line 2: at column 3, found "big", expected a number'),
        ("  kernel cuda: k.cuh\n    treads: 32", 'line 3: found "treads"'),
        ("  kernel a, b: k.cuh\n    threads: 32\n    grid: 1", "2 names, expected one for each"),
        ("  formula: absent.cuh", "cannot read .*absent.cuh"),
        ("  state n", 'mine.op, line 2: found "state n", expected the form "state: ..."'),
        ("  state:", 'line 2: .*expected the form "state: ..."'),
        ("  team 64: 1", 'line 2: .*expected the form "team: ..."'),
        ("  kernel: k.cuh", 'line 2: .*expected the form "kernel ...: ..."'),
        ("  kernel cuda: k.cuh\n    aligned: 16", 'line 3: .*the form "aligned ...: ..."'),
        ("  flops: n\n  flops: 2 * n", 'line 3: "flops" is given on line 2 already'),
        ("  tasks: n", "there is no formula"),
        ("  kernel cuda: k.cuh\n    like: other", 'line 3: .*"other".*naming an earlier kernel'),
        (f"{KERNEL}  kernel b: k.cuh\n    grid: 2\n    like: a", "line 7: .*first entry"),
        (f"{KERNEL}    launch last again: 1", '"last again" repeats no earlier one'),
        (f"{KERNEL}    tiles x: n by 24", 'boxes of "24" rows, expected 8, 16, 32 or 64'),
        (
            "  kernel cuda: k.cuh\n    threads: 32\n    grid: 1\n    scratch s: float[n]",
            r"my_bad. scratch s is .*expected the form float32",
        ),
        ("  slack: 2 steps", 'line 2: .*found "steps", expected nothing after the value'),
        ("  slack: -1", "line 2: .*slack is -1, expected 0 or more"),
        ("  flops: m", 'flops: at column 1, unknown name "m"'),
        ("  hook refine: check", "only a built-in op"),
        ("op my_other(x: float[n]) -> y: x[n]", "has 2 ops, expected 1"),
        ("static: n", 'line 2: found "static", expected "op" or "for"'),
    ],
)
def test_a_bad_file_is_refused(entry, message, tmp_path):
    with pytest.raises((ArgumentError, opkiln.Error), match=message):
        define_file(tmp_path, f"op my_bad(x: float[n]) -> y: x[n]\n{entry}\n", k=EMPTY)
    assert "my_bad" not in opkiln.ops()


def test_a_signature_that_never_closes_is_refused(tmp_path):
    with pytest.raises(ArgumentError, match="past the limit of 4096 characters"):
        define_file(tmp_path, "op my_open(\n" + " x\n" * 150_000)


def test_only_entries_name_sources_and_those_may_lie_anywhere(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/é.cuh").write_text(f"{HEAD}i64 i, Team) {{ p.y.set(2 * p.x.get(i), i); }}")
    text = """op\tmy_found(x: float32[n], face: text = ":(") -> y: x[n]
  doc: Doubles.
    formula: y = 2 x
  formula :
    ./sub/é.cuh
  tasks: n
  kernel\tcuda: k.cuh
    headers: a.cuh,
      b.cuh
    threads: 32
    grid: 1
    require n > 9: x is short
"""
    op = define_file(tmp_path, text.replace("\n", "\r"), k=EMPTY, a="", b="")
    assert op(torch.ones(3)).tolist() == [2, 2, 2]
    with pytest.raises(ArgumentError, match="For a file, pass a Path"):
        opkiln.define(str(tmp_path / "mine.op"))
    with pytest.raises(ArgumentError, match=r"mine\.op has 0 ops"):
        define_file(tmp_path, "")


def test_a_file_reads_the_same_however_it_was_saved(tmp_path):
    text = "op my_saved(x: float[n]) -> y: x[n]\n\tdoc: Halves x².\n\tstatic: n"
    ops = []
    for encoding, newline in [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")]:
        (tmp_path / "my op.op").write_text(text, encoding, newline=newline)
        ops.append(opkiln.define(tmp_path / "my op.op"))
    assert ops[0] is ops[1] is ops[2]
    assert (ops[0].dynamic_axes, ops[0].__doc__[:10]) == ((), "Halves x².")


@pytest.mark.parametrize(
    ("signature", "message"),
    [
        ("f(x: float[n], a: text(b|c) = b) -> y: x[n]", "expected text in double quotes"),
        ("f(x: float[n]) -> y: x[n] = z", "expected an input that the result may replace"),
        ("f(x: float[n], k: integer) -> y: x[n] if k", "expected a flag"),
        ("f(x: float[n], k: integers = [1.5]) -> y: x[n]", "whole number"),
        ("f(x: float[n], more: operands?) -> y: x[n]", "only a built-in op"),
        ("f(x: float[n], s: float[...]) -> y: x[n]", "only a built-in op can leave a shape open"),
        ("f(x: float[m, n | ...]) -> y: x[n]", "only a built-in op can leave a shape open"),
        ("f(x: float[n]) -> y: x[n | ...]", "only a built-in op can leave a shape open"),
        ("f(x: float[m | n]) -> y: x[n]", r'found "n", expected "\.\.\."'),
        ("f(x: float[m | ..., n]) -> y: x[n]", 'found "n", expected "]"'),
        ("f(x: float[..., n]) -> y: x[n]", 'found "n", expected "]"'),
    ],
)
def test_a_bad_setting_or_result_is_refused(signature, message):
    with pytest.raises(ArgumentError, match=message):
        opkiln.define(signature)


def test_a_tensor_may_be_named_as_a_kind_is():
    op = opkiln.define("my_named(text: index[n], more: text[n]) -> y: text[n]")
    assert op.infer(fake((3,), "int32"), fake((3,), "int32")).dtype == "int32"


def two_passes():
    return opkiln.define(
        "my_two_passes(x: float[rows..., n]) -> (y: x[rows..., n])",
        static="n",
        source=TWO_PASSES,
        threads=64,
        grid="rows",
        aligned={"x": 16, "y": 16},
        any_layout=True,
        scratch={"squares": "float32[rows, n]", "sums": "float32[rows]"},
        launches={"finish": "rows"},
        reference=lambda x: x * x + x.flatten(0, -2)[-1].sum(),
    )


def test_any_layout_compiles_once_and_scratch_is_workspace():
    op, x = two_passes(), fake((5, 40), "float16")
    gapped = fake((2, 3, 8, 40), "float16", strides=(4000, 400, 48, 1))
    assert compiled(op, x)[0].key == compiled(op, gapped)[0].key
    assert compiled(op, x, target="sm_80")[0].spill_bytes == 0
    kernel = op.kernels(x, target="sm_90")[0]
    assert kernel.workspace_size(x, target="sm_90") == 5 * 40 * 4 + 32
    refusal = kernel.supports(fake((5, 40), "float16", strides=(44, 1)), target="sm_90").error
    assert "x has rows aligned to 8 bytes, needs 16" in refusal


def test_launches_run_in_turn_over_their_scratch(gpu):
    x = relaid(normal(2, 3, 7, 40), order=[1, 0, 2, 3], gaps=[8, 8, 8, 0])
    assert two_passes().check(x).passed


def test_a_kernel_may_be_like_another_and_repeat_a_launch(tmp_path, device):
    op = define_file(
        tmp_path,
        """op my_rounds(mut x: float32[n])
  kernel once: k.cuh
    constant by: 1
    require n > 1: x is too short
    threads: 32
    grid: 1
    launch triple: 1
  kernel twice: k.cuh
    like: once
    constant by: 2
    launch kernel again: 1
    launch triple again: 1
""",
        k="""
        #define OWN threadIdx.x
        TILE_DEVICE void kernel(const Arguments& p) { p.x.set(p.x.get(OWN) + by, OWN); }
        TILE_DEVICE void triple(const Arguments& p) { p.x.set(p.x.get(OWN) * 3, OWN); }
        """,
    )
    kernels = {each.metadata.name: each for each in op.kernels(torch.ones(2), target="sm_90")}
    for name, result in [("once", 6), ("twice", 33)]:
        x = torch.ones(2)
        assert "too short" in kernels[name].supports(x[:1], target="sm_90").error
        assert kernels[name].compile(x, target="sm_90").module_source.count("extern") == 2
        if device.type == "cuda":
            kernels[name].run(x)
            assert x.tolist() == [result] * 2


def test_a_cluster_needs_sm_90_and_whole_clusters():
    op = opkiln.define(
        "my_clustered(mut x: float32[n])", source=EMPTY, threads=32, grid="2 * n", cluster=2
    )
    x = fake((3,), "float32")
    kernel = op.kernels(x, target="sm_90")[0]
    assert "TILE_CLUSTER 2" in kernel.compile(x, target="sm_90").module_source
    assert "needs clusters" in kernel.supports(x, target="sm_80").error
