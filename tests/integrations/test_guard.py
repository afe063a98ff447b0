"""accelerate leaves out a kernel that is wrong on the user's device, or does not compile."""

import warnings

import mlx.core as mx
import pytest
from mlx_lm.models.cache import KVCache, make_prompt_cache

from architectures import decode, serve
from emulator import Emulator
from helpers import same_bits
from mlx_fused import accelerate
from mlx_fused._integrations.mlx_lm import guard
from mlx_fused._integrations.mlx_lm.paged.store import Format
from small_models import LAYERS, assert_close, small
from toolchain import LLVM, require

pytestmark = pytest.mark.xdist_group("broken shaders")

KERNELS = ("rope", "attention", "gather", "copy_blocks")
OURS = {"RopeCache", "FusedRope", "WriteSlots", "PagedAttention", "GatherRows", "CopyBlocks"}

# A build takes long, so one has all the faults. Attention's shows only with plain pools, and the
# others only with quantized ones.
FAULTS = (
    ("a.cap : a.scale;", "a.cap : a.scale * (options.k_bits ? 1.0f : 0.9f);"),
    (
        "Scalar::fma(float(code), scale, bias);\n  }\n  return pack",
        "code * scale + 0 * bias;}return pack",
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


@pytest.mark.parametrize("format", [None, Format(8, 32), Format(4, 64), Format(4, 128)], ids=str)
def test_right_kernels_pass_and_draw_no_random_number(backend, dtype, format):
    mx.random.seed(1)
    expected = mx.random.uniform()
    mx.random.seed(1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert guard.find_faults(KERNELS, dtype, format) == {}
    assert same_bits(mx.random.uniform(), expected)


def test_patch_of_stock_rope_is_not_blamed_on_our_kernel(backend, monkeypatch):
    monkeypatch.setattr(mx.fast, "rope", lambda x, *_, **__: x)
    assert guard.find_faults(KERNELS, mx.float32, None) == {}


@pytest.mark.parametrize("paged", [False, True])
def test_wrong_attention_is_left_out_and_the_rest_is_kept(broken, paged):
    model = small()
    report, warned = accelerate_with_warnings(model, paged=paged)
    assert (warned, len(report.fused), len(report.paged)) == (1, LAYERS, LAYERS * paged)
    assert [*report.stock_attention.values()] == LAYERS * [
        "the attention kernel disagrees with stock MLX on this device"
    ]
    assert_close(serve(model), serve(small()))
    assert decode(model)[1]["PagedAttention"] == 0


def test_quantized_pools_are_refused_if_a_kernel_that_they_need_is_wrong(broken):
    model = small()
    with (
        pytest.warns(RuntimeWarning, match="The gather kernel disagrees"),
        pytest.raises(ValueError, match="kv_bits needs a layer that can be paged, but the gather"),
    ):
        accelerate(model, paged=True, kv_bits=8, kv_group_size=32)
    assert not OURS & decode(model)[1].keys()


@pytest.mark.parametrize("op", ["rope_pool_fused", "copy_blocks"])
@pytest.mark.parametrize("fault", [mx.negative, lambda x: x * mx.nan], ids=["sign", "NaN"])
def test_model_is_not_paged_if_a_kernel_that_writes_is_wrong(emulated, monkeypatch, op, fault):
    right = getattr(guard, op)
    monkeypatch.setattr(guard, op, lambda *a, **k: [*(out := right(*a, **k))[:-1], fault(out[-1])])
    model = small()
    report, warned = accelerate_with_warnings(model, paged=True)
    assert (warned, report.paged, len(report.fused)) == (1, [], LAYERS * (op == "copy_blocks"))
    assert type(make_prompt_cache(model)[0]) is KVCache
    assert_close(decode(model)[0], decode(small())[0])


def test_model_runs_stock_if_the_shaders_do_not_load(emulated, tmp_path):
    model = small()
    with emulated.installed(emulated.load(tmp_path / "gone.metallib")):
        report, warned = accelerate_with_warnings(model, paged=True)
        logits, launches = decode(model)
        assert same_bits(logits, decode(small())[0])
    assert (warned, report.fused, report.attention, report.paged) == (len(KERNELS), [], [], [])
    assert "the rope kernel fails on this device" in str(report)
    assert not OURS & launches.keys()
