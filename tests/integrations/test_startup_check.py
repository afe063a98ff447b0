"""accelerate leaves out a kernel that is wrong on the user's device, or does not compile."""

import copy
import warnings
from functools import partial

import mlx.core as mx
import pytest
from mlx_lm.models.cache import KVCache, QuantizedKVCache, make_prompt_cache

from architectures import build, decode, if_reliable, serve
from emulator import Emulator
from helpers import same_bits
from mlx_fused import accelerate
from mlx_fused._integrations.mlx_lm.startup import blocks, check
from mlx_fused._tools.bench.models import can_batch
from paged_caches import PAGED, WINDOWED, merged, prompted
from small_models import LAYERS, assert_close, small, tokens
from toolchain import LLVM, require

pytestmark = [pytest.mark.xdist_group("start-up check"), pytest.mark.usefixtures("fresh_checks")]

OURS = {"RopeCache", "FusedRope", "WriteSlots", "PagedAttention", "GatherRows", "CopyBlocks"}
EIGHT_BITS = PAGED | {"kv_bits": 8, "kv_group_size": 32}

# A build takes long, so one has all the faults. Each shows only with heads of one size.
SCALE = "a.cap : a.scale;"
SCALED_WRONGLY = (
    "(a.k_size == 24 || (a.k_size == 40 && S::kColumns > 8)"
    " || (a.k_size == 48 && a.partition.prompts) || (a.k_size == 96 && options.k_bits == 4))"
)
FAULTS = (
    (SCALE, f"a.cap : a.scale * ({SCALED_WRONGLY} ? 0.9f : 1.0f);"),
    ("spans_of(a, sequence).count};", "spans_of(a, sequence).count - (a.k_size == 56)};"),
    ("other < mergers_for(spans.end);", "other < mergers_for(spans.end) && a.k_size != 72;"),
    ("i < part.lanes.value; ++i) {", "i + (part.size == 80) < part.lanes.value; ++i) {"),
    (
        "rotate_lane<T>(x[0], x[1], angles, options.traditional);",
        "rotate_lane<T>(x[0], x[1], angles, options.traditional != "
        "(part.size == 88 && options.heads_per_thread == 4));",
    ),
    (
        "Scalar::fma(float(code), scale, bias);\n  }\n  return values",
        "code * scale + 0 * bias;}return values",
    ),
)


@pytest.fixture
def broken():
    require("clang++-19", how=LLVM)
    with mx.stream(mx.cpu), Emulator(faults=FAULTS).installed():
        yield


def accelerate_with_warnings(model, **options):
    with pytest.warns(RuntimeWarning, match="so it is left out.*mlx-fused selftest") as caught:
        report = accelerate(model, **options)
    assert {warning.filename for warning in caught} == {__file__}
    return report, len(caught)


@pytest.mark.parametrize("options", [{}, PAGED | {"kv_bits": 4}], ids=["plain", "4 bits"])
def test_right_kernels_pass_and_draw_no_random_number(backend, dtype, options):
    model = small(head_dim=64, num_attention_heads=2, num_key_value_heads=1)
    model.set_dtype(dtype)
    mx.random.seed(1)
    expected = mx.random.uniform()
    mx.random.seed(1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        accelerate(model, **options)
    assert same_bits(mx.random.uniform(), expected)


def test_patch_of_a_stock_op_is_not_blamed_on_our_kernels(backend, monkeypatch):
    monkeypatch.setattr(mx.fast, "rope", lambda x, *_, **__: x)
    monkeypatch.setattr(mx.fast, "rms_norm", lambda x, *_, **__: x)
    assert len(accelerate(small(head_dim=16), paged=True).attention) == LAYERS


def workload(model, quantizes):
    """Prompts, verification and decoding, alone and in a batch, on few keys and on many."""
    makers = [partial(make_prompt_cache, model)]
    if quantizes:
        makers += [lambda n=n: [QuantizedKVCache(32, n) for _ in model.layers] for n in (4, 8)]
    for make in makers:
        for prompt in (5, 260):
            cache = make()
            for length in (prompt, 1, 1, 2, 3, 5, 9, 16, 20):
                mx.eval(model(tokens(1, length), cache=cache))
            if make is makers[0] and can_batch(model):
                batch = merged([cache, copy.deepcopy(cache), prompted(model, 3)])
                for length in (1, 1, 2, 4, 8, 16):
                    mx.eval(model(tokens(3, length), cache=batch))


def in_bfloat16(name, **changes):
    model = small(name, **changes)
    model.set_dtype(mx.bfloat16)
    return model


ONE_KV_HEAD = {"num_key_value_heads": 1, "hidden_size": 32, "intermediate_size": 32}
GEMMA_4 = ONE_KV_HEAD | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "global_head_dim": 64}
GEMMA_4 |= {"layer_types": 2 * WINDOWED["layer_types"]}


@pytest.mark.parametrize(
    ("name", "changes", "options"),
    [
        ("qwen3", ONE_KV_HEAD, {}),
        ("llama", ONE_KV_HEAD | WINDOWED, EIGHT_BITS),
        pytest.param(
            "qwen3", {"hidden_size": 32}, EIGHT_BITS | {"kv_bits": 4}, marks=pytest.mark.long
        ),
        pytest.param("gemma4", GEMMA_4, PAGED, marks=pytest.mark.long),
        *(
            pytest.param(name, {}, PAGED, marks=[pytest.mark.long, *if_reliable(name).marks])
            for name in ("gpt_oss", "deepseek_v3", "llama4", "phi", "gpt2", "qwen3_5_moe")
        ),
    ],
    ids=lambda x: x if isinstance(x, str) else "paged" * ("paged" in x),
)
def test_check_launches_every_pipeline_that_the_model_then_uses(emulated, name, changes, options):
    # On the CPU, MLX has experts only in float32.
    model = in_bfloat16(name, **changes) if changes else build(name)
    accelerate(model, **options)
    checked = {one["pipeline"] for one in emulated.dispatches()}
    workload(model, quantizes=name == "qwen3")
    used = {one["pipeline"] for one in emulated.dispatches()}
    assert used
    assert used <= checked


@pytest.mark.long
def test_fault_in_any_one_pipeline_is_caught(emulated, monkeypatch):
    uses = []
    with monkeypatch.context() as patch:
        patch.setattr(check, "fault_of", uses.append)
        accelerate(in_bfloat16("qwen3", **ONE_KV_HEAD), **EIGHT_BITS)
    users = {}
    for use in uses:
        assert check.fault_of(use) is None
        users = {one["pipeline"]: use for one in emulated.dispatches()} | users
    kernels = {"rope", "attend_2x8", "attend_2x32", "merge_spans", "gather", "copy_blocks"}
    assert all(any(name.startswith(kernel) for name in users) for kernel in kernels)
    for pipeline, use in users.items():
        with emulated.spoiling(pipeline):
            assert check.fault_of(use) == "disagrees with stock MLX on this device", pipeline


@pytest.mark.parametrize(
    ("size", "kernel"),
    [
        pytest.param(40, "attention", id="the shape for verification"),
        pytest.param(48, "attention", id="prompts"),
        pytest.param(56, "attention", id="the merge"),
        pytest.param(72, "attention", id="the merge of many spans"),
        pytest.param(96, "attention", id="a 4-bit cache"),
        pytest.param(80, "rope", id="the norm"),
        pytest.param(88, "rope", id="four heads to a thread"),
    ],
)
@pytest.mark.long
def test_fault_in_a_shader_that_only_some_calls_reach_is_caught(broken, size, kernel):
    with pytest.warns(RuntimeWarning, match=f"The {kernel} kernel disagrees") as caught:
        accelerate(in_bfloat16("qwen3", head_dim=size, **ONE_KV_HEAD))
    assert len(caught) == 1


def test_sizes_that_the_model_takes_on_later_are_checked_before_their_first_use(broken):
    model, stock = small(**ONE_KV_HEAD), small(head_dim=80, **ONE_KV_HEAD)
    accelerate(model)
    model.model.layers = small(head_dim=80, **ONE_KV_HEAD).layers
    model.update(stock.parameters())
    with pytest.warns(RuntimeWarning, match="The rope kernel disagrees"):
        logits, graph = decode(model)
    assert graph["RopeCache"] == 0
    assert_close(logits, decode(stock)[0])


@pytest.mark.parametrize("paged", [False, True])
def test_wrong_attention_is_left_out_and_the_rest_is_kept(broken, paged):
    model = small(head_dim=24)
    report, warned = accelerate_with_warnings(model, paged=paged)
    assert (warned, len(report.fused), len(report.paged)) == (1, LAYERS, LAYERS * paged)
    assert [*report.stock_attention.values()] == LAYERS * [
        "the attention kernel disagrees with stock MLX on this device"
    ]
    assert_close(serve(model), serve(small(head_dim=24)))
    assert decode(model)[1]["PagedAttention"] == 0


def test_quantized_pools_are_refused_if_a_kernel_that_they_need_is_wrong(broken):
    model = small(**ONE_KV_HEAD)
    with (
        pytest.warns(RuntimeWarning, match="The gather kernel disagrees"),
        pytest.raises(ValueError, match="kv_bits needs a layer that can be paged, but the gather"),
    ):
        accelerate(model, **EIGHT_BITS)
    assert not OURS & decode(model)[1].keys()
    accelerate(model, paged=True)
    with (
        pytest.warns(RuntimeWarning, match="The gather kernel disagrees"),
        pytest.raises(ValueError, match="cannot be paged, since the gather kernel"),
    ):
        prompted(model, 3)[0].to_quantized(32, 8)


@pytest.mark.parametrize("fault", [mx.negative, lambda x: x * mx.nan], ids=["sign", "NaN"])
def test_model_is_not_paged_if_a_kernel_that_writes_is_wrong(emulated, monkeypatch, fault):
    right = blocks.copy_blocks
    monkeypatch.setattr(blocks, "copy_blocks", lambda *a: [(out := right(*a))[0], fault(out[1])])
    model = small(head_dim=16)
    report, warned = accelerate_with_warnings(model, paged=True)
    assert (warned, report.paged, len(report.fused)) == (1, [], LAYERS)
    assert type(make_prompt_cache(model)[0]) is KVCache
    assert_close(decode(model)[0], decode(small(head_dim=16))[0])


def test_model_runs_stock_if_the_shaders_do_not_load(emulated, tmp_path):
    model = small()
    with emulated.installed(emulated.load(tmp_path / "gone.metallib")):
        report, warned = accelerate_with_warnings(model, paged=True)
        logits, launches = decode(model)
        assert same_bits(logits, decode(small())[0])
    assert (warned, report.fused, report.attention, report.paged) == (5, [], [], [])
    assert "the rope kernel fails on this device" in str(report)
    assert not OURS & launches.keys()
