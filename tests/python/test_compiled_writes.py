"""Writes to views under Inductor: they land where they do in eager code, and copy no cache."""

import opkiln
import opkiln.torch
import pytest
import torch
from support import assert_same_bits, normal
from torch._inductor.utils import run_and_get_code

TOKENS, HEADS, WIDTH = 5, 2, 16
CACHE = (3, 4, HEADS, WIDTH)  # pages, page_size, heads, width


@pytest.fixture(autouse=True, params=[torch.no_grad, torch.inference_mode])
def fresh_compiler(request):
    torch.compiler.reset()
    with (
        request.param(),
        torch._dynamo.config.patch(error_on_recompile=True),
        torch._functorch.config.patch(enable_autograd_cache=False),  # It would skip the rewriting.
    ):
        yield


@pytest.fixture(params=[True, False], ids=["dynamic", "static"])
def dynamic(request):
    return request.param


def compare(step, make, dynamic):
    """`make` gives the buffers and the arguments, which are views of them. Returns the code."""

    def run(function):
        torch.manual_seed(0)
        buffers, arguments = make()
        results = function(*arguments)
        return (*buffers, *(results or ()))

    function = torch.compile(step, fullgraph=True, dynamic=dynamic)
    actual, (code,) = run_and_get_code(run, function)
    assert_same_bits(actual, run(step))
    return code[code.index("def call(") : code.rindex("def benchmark_compiled_module")]


def assert_no_kernel_of_inductors(code):
    assert "fused" not in code
    assert "copy_" not in code


def new_tokens(device):
    k, v = (normal(TOKENS, HEADS, WIDTH).to(device) for _ in "kv")
    return k, v, torch.arange(2, 2 + TOKENS, device=device)


CUTS = {
    "layer": ((3, 2, *CACHE), lambda pool: (pool[1, 0], pool[1, 1])),
    "interleaved": ((CACHE[0], 2, *CACHE[1:]), lambda pool: (pool[:, 0], pool[:, 1])),
    "pages": ((9, *CACHE[1:]), lambda pool: (pool[3:6], pool[6:])),
}


@pytest.mark.parametrize("inside", [True, False], ids=["cut_inside", "cut_outside"])
@pytest.mark.parametrize("layout", CUTS)
def test_caches_that_are_views_of_one_buffer(layout, inside, dynamic, device):
    shape, cut = CUTS[layout]
    if layout == "interleaved" and dynamic and not inside and torch.is_inference_mode_enabled():
        pytest.skip("PyTorch compiles no write to such inputs, not even with its own operators")

    def step(k, v, slots, *caches):
        opkiln.append_kv(k, v, *(cut(*caches) if inside else caches), slots, v_scale=2.0)

    def make():
        pool = normal(*shape).to(device)
        return [pool], (*new_tokens(device), *([pool] if inside else cut(pool)))

    assert_no_kernel_of_inductors(compare(step, make, dynamic))


def test_a_decode_step_over_the_layers_of_one_buffer(dynamic, device):
    def step(q, k, v, slots, table, scale, pages, lengths, *caches):
        for k_cache, v_cache in zip(caches[::2], caches[1::2], strict=True):
            q = opkiln.rope_append_kv(
                q, k, v, slots, table, k_cache, v_cache, slots, k_scale=0.5, v_scale=scale
            )
            q = opkiln.paged_attention(q, k_cache, v_cache, pages, lengths)
        return (q,)

    def make():
        pool = normal(4, *CACHE).to(device)
        k, v, slots = new_tokens(device)
        pages = torch.arange(3, device=device, dtype=torch.int32).repeat(TOKENS, 1)
        rest = normal(9, WIDTH).to(device), torch.tensor(4.0, device=device), pages
        return [pool], (k + 1, k, v, slots, *rest, slots.int(), *pool)

    assert_no_kernel_of_inductors(compare(step, make, dynamic))


def test_a_view_of_an_input_that_is_a_view_itself(dynamic, device):
    def step(k, v, slots, k_caches, v_caches):
        torch.ops.opkiln.append_kv(k, v, k_caches[1], v_caches[1], slots)

    def make():
        pools = [normal(5, *CACHE).to(device) for _ in "kv"]
        return pools, (*new_tokens(device), *(pool[1:] for pool in pools))

    assert_no_kernel_of_inductors(compare(step, make, dynamic))


@pytest.mark.parametrize(
    "cut", [lambda t: t[:6, :6], lambda t: t[1:7], lambda t: t[6:], lambda t: t[2:8, 3:9].T]
)
def test_writes_by_pytorch_before_and_between(cut, dynamic, device):
    def step(x, rows):
        rows.add_(1)
        opkiln.softmax(x[:2], out=rows[2:4])
        rows[:, 0].zero_()
        opkiln.softmax(x[2:], out=rows[4:])

    def make():
        whole = normal(12, 16, dtype=torch.float32).to(device)
        return [whole], (torch.randn(4, cut(whole).size(1)), cut(whole))

    compare(step, make, dynamic)


def test_a_users_op_that_writes_views(dynamic):
    def reference(k_cache, v_cache):
        k_cache += 1
        v_cache *= 2

    op = opkiln.define(
        "my_bump(mut k_cache: float32[n], mut v_cache: float32[n])", reference=reference
    )

    def step(whole):
        op(whole[0], whole[2])

    def make():
        whole = torch.randn(4, 8, device="cpu")
        return [whole], (whole[1:],)

    compare(step, make, dynamic)


def test_a_users_op_that_writes_three_inputs_of_one_buffer(dynamic):
    def reference(a, b, c):
        a += b
        b += c
        c *= 2

    signature = "my_shift(mut a: float32[n], mut b: float32[n], mut c: float32[n])"
    op = opkiln.define(signature, reference=reference)

    def step(a, b, c):
        op(a, b, c)
        op(c, a, b)

    def make():
        whole = torch.randn(4, 8, device="cpu")
        return [whole], whole[1:].unbind()

    assert_no_kernel_of_inductors(compare(step, make, dynamic))


def test_a_buffer_of_bytes_that_is_viewed_as_a_cache(dynamic, device):
    def step(k, v, slots, pool):
        caches = pool.view(torch.float8_e4m3fn)
        opkiln.append_kv(k, v, caches[1], caches[2], slots)

    def make():
        pool = torch.zeros(3, *CACHE, dtype=torch.uint8, device=device)
        return [pool], (*new_tokens(device), pool)

    compare(step, make, dynamic)


def test_rope_in_place_on_the_keys_of_a_projection(dynamic, device):
    def step(x, weight, positions, table):
        qkv = opkiln.linear(x, weight).view(x.shape[0], -1, table.shape[1])
        q, k, v = qkv.chunk(3, dim=1)
        opkiln.rope(k, positions, table, out=k)
        return q.clone(), k.clone(), v.clone()

    def make():
        x, weight = normal(TOKENS, 24).to(device), normal(96, 24).to(device)
        return [], (x, weight, new_tokens(device)[2], normal(9, WIDTH).to(device))

    compare(step, make, dynamic)


def test_one_graph_writes_at_any_offset(device):
    @torch.compile(fullgraph=True, dynamic=True)
    def step(x, rows):
        opkiln.softmax(x, out=rows[-x.shape[0] :])

    for count, total in ((3, 11), (5, 9)):
        x, rows = normal(count, 32).to(device), normal(total, 32).to(device) * 0
        step(x, rows)
        assert not rows[:-count].any()
        assert_same_bits(rows[-count:], opkiln.softmax(x))


def test_the_values_from_before_a_write_can_still_be_read(dynamic, device):
    def step(k, v, slots, k_cache, v_cache):
        before = k_cache.clone(), v_cache.clone()
        opkiln.append_kv(k, v, k_cache, v_cache, slots)
        return k_cache - before[0], v_cache - before[1]

    def make():
        pool = normal(3, *CACHE).to(device)
        return [pool], (*new_tokens(device), pool[1], pool[2])

    compare(step, make, dynamic)
