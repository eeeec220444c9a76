"""Targets, kernels, artifacts, plans, options and caches, with rms_norm as the example."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import opkiln
import pytest
import torch
from opkiln import ArgumentError, rms_norm
from support import assert_same_bits, normal, relaid, run_python

WIDTH = 1536
UNSEEN_WIDTHS = itertools.count(808, 8)


@pytest.fixture
def call():
    return normal(24, WIDTH), normal(WIDTH)


@pytest.fixture
def cold_width(tmp_path, monkeypatch):
    """A width that neither this process nor the disk cache, in tmp_path, has code for."""
    monkeypatch.setenv("OPKILN_CACHE_DIR", str(tmp_path))
    return next(UNSEEN_WIDTHS)


def fake_call(rows=24, n=WIDTH, **layout):
    return opkiln.fake([rows, n], "bfloat16", **layout), opkiln.fake([n], "bfloat16")


def artifact_for(arguments, target="sm_90"):
    best, *_ = rms_norm.kernels(*arguments, target=target)
    return best.compile(*arguments, target=target)


def compile_elsewhere(n, target="sm_90", **environment):
    """Compiles the best kernel for a width in another process, and returns (compiles, hits)."""
    script = f"""
        import opkiln
        call = opkiln.fake([24, {n}], "bfloat16"), opkiln.fake([{n}], "bfloat16")
        opkiln.rms_norm.kernels(*call, target="{target}")[0].compile(*call, target="{target}")
        print(opkiln.stats().compiles, opkiln.stats().cache_hits)
    """
    return tuple(map(int, run_python(script, **environment).split()))


def chosen_name(call):
    return rms_norm.plan(*call).kernel.metadata.name


# ---- Targets and fakes --------------------------------------------------------------------------


def test_spellings_of_a_target():
    hopper = {opkiln.Target(text) for text in ("90", "9.0", "SM_90", "sm_90", "sm_90a")}
    assert list(map(str, hopper)) == ["sm_90a"]
    pdl = {text: opkiln.Target(text).supports_pdl for text in ("cpu", "sm_80", "sm_90")}
    assert pdl == {"cpu": False, "sm_80": False, "sm_90": True}


@pytest.mark.parametrize("text", ["hopper", "sm_", "sm_90b", "cuda:x"])
def test_an_unknown_target_is_quoted(text):
    with pytest.raises(ArgumentError, match=text):
        opkiln.Target(text)


def test_the_cuda_target_is_the_current_gpu(gpu):
    target, properties = opkiln.Target("cuda"), torch.cuda.get_device_properties(gpu)
    assert target.architecture == 10 * properties.major + properties.minor
    assert target.sm_count == properties.multi_processor_count


def test_fakes():
    plain = opkiln.fake((2, 3, 8), torch.float16)
    assert (plain.shape, plain.strides, plain.dtype) == ((2, 3, 8), (24, 8, 1), "float16")
    skewed = opkiln.fake((2, 8), "float32", strides=(1, 2), align=4)
    assert (plain.align, skewed.align, skewed.strides) == (16, 4, (1, 2))
    with pytest.raises(ArgumentError, match="float17"):
        opkiln.fake((2,), "float17")
    with pytest.raises(ArgumentError, match="fake"):
        rms_norm(plain)


def test_a_call_too_large_for_memory_can_be_asked_about():
    rows = 10**11
    assert rms_norm.infer(*fake_call(rows)).shape == (rows, WIDTH)
    assert rms_norm.roofline(*fake_call(rows)).bytes == (2 * rows + 1) * WIDTH * 2
    assert rms_norm.kernels(*fake_call(rows), target="sm_90")


# ---- Kernels and artifacts ----------------------------------------------------------------------


def test_explain_ranks_kernels_and_gives_reasons():
    misaligned = fake_call(align=2)
    (best, accepted), *others = rms_norm.explain(*misaligned, target="sm_90")
    assert accepted
    assert rms_norm.kernels(*misaligned, target="sm_90") == [best]
    assert others
    for kernel, status in others:
        assert not status
        assert "align" in status.error
        assert kernel.supports(*misaligned, target="sm_90").error == status.error
        with pytest.raises(ArgumentError, match="align"):
            kernel.compile(*misaligned, target="sm_90")


def test_metadata_filters_kernels_and_is_read_only():
    [kernel] = rms_norm.kernels(
        *fake_call(), target="sm_90", where=lambda each: each.design.get("thread_chunks") == 2
    )
    metadata = kernel.metadata
    assert (metadata.op, metadata.batch_invariant) == ("rms_norm", True)
    assert metadata.needs["x"]["row_alignment"] == 16
    with pytest.raises(AttributeError):
        metadata.name = "renamed"


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "sm_100", "sm_120"])
def test_an_artifact_for_any_gpu_is_made_anywhere(target):
    artifact = artifact_for(fake_call(), target)
    assert artifact.target == str(opkiln.Target(target))
    assert artifact.cubin[1:4] == b"ELF"
    assert 0 < artifact.registers <= 255
    assert artifact.spill_bytes == 0
    assert str(WIDTH) in artifact.module_source
    assert artifact.module_source.splitlines()[-1] in artifact.device_source


def test_few_artifacts_serve_all_row_counts():
    keys = {artifact_for(fake_call(int(1.2**power))).key for power in range(80)}
    assert len(keys) <= 3
    assert artifact_for(fake_call(n=128)).key not in keys


def test_a_saved_artifact_comes_back_whole_or_not_at_all(tmp_path):
    artifact, path = artifact_for(fake_call()), tmp_path / "kept.oka"
    artifact.save(path)
    loaded = opkiln.Artifact.load(str(path))
    for field in ("key", "target", "cubin", "device_source", "module_source", "registers"):
        assert getattr(loaded, field) == getattr(artifact, field)
    whole = path.read_bytes()
    for damaged in (b"", whole[:-1], whole[:999] + bytes([whole[999] ^ 4]) + whole[1000:]):
        path.write_bytes(damaged)
        with pytest.raises((ArgumentError, opkiln.Error), match=path.name):
            opkiln.Artifact.load(path)
    with pytest.raises(opkiln.Error, match="absent"):
        opkiln.Artifact.load(tmp_path / "absent")


def test_a_kernel_runs_with_a_workspace_and_unchecked(call):
    for kernel in rms_norm.kernels(*call):
        workspace = torch.empty(kernel.workspace_size(*call) + 16, dtype=torch.uint8)
        kernel.initialize_workspace(*call, workspace=workspace)
        result = kernel.run(*call, workspace=workspace, assume_supported=True)
        assert_same_bits(result, rms_norm(*call))


def test_a_workspace_is_a_contiguous_tensor(call):
    for workspace in (bytearray(64), torch.empty(64, dtype=torch.uint8)[::2]):
        with pytest.raises(ArgumentError, match=r"workspace .* contiguous tensor"):
            rms_norm(*call, workspace=workspace)


def test_a_kernel_of_another_op_or_back_end_is_refused(call, device):
    with pytest.raises(ArgumentError, match="layer_norm"):
        rms_norm.plan(*call, kernel=opkiln.layer_norm.kernels(*call)[0])
    foreign = rms_norm.kernels(*fake_call(), target="sm_90" if device.type == "cpu" else "cpu")[0]
    for unchecked in (False, True):
        with pytest.raises(ArgumentError, match=foreign.metadata.name):
            foreign.run(*call, assume_supported=unchecked)


def test_another_calls_artifact_is_refused(call):
    with pytest.raises(ArgumentError, match="artifact"):
        rms_norm.kernels(*call)[0].run(*call, artifact=artifact_for(fake_call(n=128)))


def test_a_loaded_artifact_runs_with_compiling_off(gpu, call, tmp_path):
    kernel = rms_norm.kernels(*call)[0]
    kernel.compile(*call).save(tmp_path / "kept.oka")
    with opkiln.options(jit=False):
        result = kernel.run(*call, artifact=opkiln.Artifact.load(tmp_path / "kept.oka"))
    assert_same_bits(result, rms_norm(*call))


# ---- Caches -------------------------------------------------------------------------------------


def test_threads_that_want_one_artifact_compile_it_once(cold_width):
    before = opkiln.stats()
    with ThreadPoolExecutor(4) as pool:
        keys = {artifact.key for artifact in pool.map(artifact_for, [fake_call(n=cold_width)] * 4)}
    after = opkiln.stats()
    assert len(keys) == 1
    assert (after.compiles - before.compiles, after.cache_hits - before.cache_hits) == (1, 3)


def test_the_disk_cache_serves_other_processes_and_mends_itself(cold_width, tmp_path):
    artifact_for(fake_call(n=cold_width))
    assert compile_elsewhere(cold_width, OPKILN_JIT=0) == (0, 1)
    [entry] = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:100])
    assert compile_elsewhere(cold_width) == (1, 0)
    assert opkiln.Artifact.load(entry).cubin


def test_with_jit_off_only_cached_code_is_served(cold_width):
    arguments = fake_call(n=cold_width)
    with opkiln.options(jit=False), pytest.raises(opkiln.Error, match="compiling is off"):
        artifact_for(arguments)
    key = artifact_for(arguments).key
    with opkiln.options(jit=False):
        assert artifact_for(arguments).key == key


def test_a_capture_refuses_to_compile_and_survives(gpu, cold_width):
    x, counter, graph = normal(24, cold_width), torch.zeros(1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        counter += 1
        with pytest.raises(opkiln.Error, match="during graph capture"):
            rms_norm(x)
    graph.replay()
    assert counter.item() == 1


def test_a_capture_loads_what_the_disk_cache_holds(gpu, cold_width):
    assert compile_elsewhere(cold_width, "cuda") == (1, 0)
    x, weight, graph = normal(24, cold_width), normal(cold_width), torch.cuda.CUDAGraph()
    before = opkiln.stats().compiles
    with torch.cuda.graph(graph):
        y = rms_norm(x, weight)
    x.normal_()
    graph.replay()
    assert_same_bits(y, rms_norm(x, weight))
    assert opkiln.stats().compiles == before


# ---- Plans --------------------------------------------------------------------------------------


def test_a_plan_from_fakes_runs_real_tensors(call, device):
    plan = rms_norm.plan(*fake_call(), target=device.type)
    assert plan.kernel == rms_norm.kernels(*call)[0]
    assert "rms_norm" in repr(plan)
    assert_same_bits(plan(*call), rms_norm(*call))


def test_a_plan_keeps_its_numbers_unless_given_new_ones(call):
    plan = rms_norm.plan(*call, eps=0.5)
    assert_same_bits(plan(*call, eps=3), rms_norm(*call, eps=3.0))
    assert_same_bits(plan(*call), rms_norm(*call, eps=0.5))
    with pytest.raises(ArgumentError, match="eps"):
        plan(*call, eps=-1)


@pytest.mark.parametrize("up_to", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda x, w: (torch.cat([x, x]), w), id="more rows"),
        pytest.param(lambda x, w: (x[:, :128].clone(), w[:128]), id="narrower"),
        pytest.param(lambda x, w: (x.half(), w), id="dtype"),
        pytest.param(lambda x, w: (relaid(x, gaps=(8, 0)), w), id="strides"),
        pytest.param(lambda x, w: (relaid(x, offset=1), w), id="alignment"),
        pytest.param(lambda x, w: (x,), id="no weight"),
    ],
)
def test_a_plan_refuses_a_call_that_it_was_not_made_for(call, change, up_to):
    with pytest.raises(ArgumentError, match="the plan is for"):
        rms_norm.plan(*call, up_to=up_to)(*change(*call))


def test_only_up_to_takes_fewer_rows(call):
    x, weight = call
    assert rms_norm.plan(*call, up_to=True)(x[:7], weight).shape == (7, WIDTH)
    with pytest.raises(ArgumentError, match="the plan is for"):
        rms_norm.plan(*call)(x[:7], weight)


def test_a_captured_plan_follows_its_input(gpu, call):
    x, weight = call
    plan, y, graph = rms_norm.plan(*call, up_to=True), torch.empty_like(x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        plan(x[:9], weight, out=y[:9])
        plan(y[:9], weight, out=y[:9])
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert_same_bits(y[:9], rms_norm(rms_norm(x[:9], weight), weight))


# ---- Options ------------------------------------------------------------------------------------


def test_options_nest_end_with_their_block_and_stay_in_their_thread(call):
    best, *_, last = (kernel.metadata.name for kernel in rms_norm.kernels(*call))
    with ThreadPoolExecutor(1) as other, opkiln.options(kernels={"rms_norm": last}):
        assert other.submit(chosen_name, call).result() == best
        with opkiln.options(kernels={"layer_norm": best}, pdl=False):
            assert chosen_name(call) == last
        with pytest.raises(KeyError), opkiln.options(kernels={"rms_norm": best}):
            raise KeyError
        assert chosen_name(call) == last
    assert chosen_name(call) == best


def test_a_named_kernel_is_checked_even_when_a_plan_is_remembered(call):
    fast = rms_norm.kernels(*call, where=lambda metadata: bool(metadata.needs))[0].metadata.name
    strided = relaid(call[0], gaps=(0, 1)), call[1]
    rms_norm(*strided)
    for name in (fast, "imaginary"):
        with opkiln.options(kernels={"rms_norm": name}), pytest.raises(ArgumentError, match=name):
            rms_norm(*strided)


@pytest.mark.parametrize("setting", [{"pdl": False}, {"batch_invariant": True}, {"sm_limit": 4}])
def test_a_setting_changes_no_bit(call, setting):
    expected = rms_norm(*call)
    with opkiln.options(**setting):
        assert_same_bits(rms_norm(*call), expected)


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ({"kernels": {"imaginary": "x"}}, "imaginary"),
        ({"kernels": {"rms_norm": 3}}, "kernels"),
        ({"kernels": "cuda_general"}, "kernels"),
        ({"sm_limit": -1}, "sm_limit"),
        ({"jit": "off"}, "jit"),
    ],
)
def test_a_bad_setting_is_named(setting, named):
    with pytest.raises(ArgumentError, match=named), opkiln.options(**setting):
        pass


@pytest.mark.parametrize("kernel", ["imaginary", 3])
def test_an_unknown_kernel_is_named(call, kernel):
    with pytest.raises(ArgumentError, match=f"kernel.*{kernel}"):
        rms_norm.plan(*call, kernel=kernel)


# ---- Check, profile and autotune ----------------------------------------------------------------


def test_check_works_on_copies_and_on_fakes(call, device):
    x, weight = call
    before, last = x.clone(), rms_norm.kernels(*call)[-1]
    report = rms_norm.check(x, weight, out=x, kernel=last)
    assert (report.passed, report.kernel) == (True, last.metadata.name)
    assert 0 < report.worst <= 1
    assert_same_bits(x, before)
    assert rms_norm.check(*fake_call(), target=device.type).passed


def test_the_figures_of_a_profile_agree(call):
    report, cost = rms_norm.profile(*call), rms_norm.roofline(*call)
    assert report.kernel == chosen_name(call)
    assert report.gigabytes_per_second * report.microseconds == pytest.approx(cost.bytes / 1e3)
    assert report.tflops * report.microseconds == pytest.approx(cost.flops / 1e6)
    assert report.roofline_share > 0


def test_autotune_remembers_its_winner_and_writes_nothing(own_cache):
    x, weight = normal(211, WIDTH), normal(WIDTH)
    before = x.clone()
    winner = rms_norm.autotune(x, weight, out=x)
    assert rms_norm.plan(x, weight).kernel == winner
    assert_same_bits(x, before)


@pytest.mark.parametrize(("value", "is_on"), [("Off", False), ("false", False), ("1", True)])
def test_a_switch_may_be_spelled_out(value, is_on):
    script = "import opkiln; print(opkiln._core.current_options().jit)"
    assert run_python(script, OPKILN_JIT=value) == str(is_on)


def test_a_cost_prints_its_numbers():
    cost = opkiln.matmul.roofline(opkiln.fake((2, 3), "float32"), opkiln.fake((3, 4), "float32"))
    assert repr(cost) == "Cost(flops=48, bytes=104)"


def test_a_large_call_on_the_general_kernel_warns_once():
    script = """
        import warnings, opkiln
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for rows, width in [(8, 1001), (2048, 1024), (2048, 1001), (4096, 1001)]:
                x, weight = (opkiln.fake((n, width), "bfloat16") for n in (rows, 1024))
                opkiln.record(opkiln.linear, x, weight, target="sm_90")
        (warning,) = caught
        print(warning.category is opkiln.PerformanceWarning, warning.message)
    """
    printed = run_python(script)
    assert printed.startswith("True [linear] a large call runs on cuda_general")
    assert "[2048, 1001]" in printed
    assert "x needs its start and its strides" in printed
