"""The epilogue under transforms. test_cases.py checks its values."""

import runpy

import mlx.core as mx
import mlx.nn as nn
import pytest

from helpers import distance, normal, primitives, same_bits
from mlx_fused import add_rms_norm, moe
from toolchain import ROOT


def stock_sum(experts, weights, residual=0):
    return residual + (experts * weights[..., None]).sum(-2)


def stock_norm(experts, weights, residual, gain):
    total = stock_sum(experts, weights, residual)
    return total, mx.fast.rms_norm(total, gain, 1e-3)


SHAPES = (3, 4, 24), (3, 4), (3, 24), (24,)
OPS = {
    "silu_mul": (moe.silu_mul, lambda gate, up: nn.silu(gate) * up, [(3, 24)] * 2),
    "weighted_sum": (moe.weighted_sum, stock_sum, SHAPES[:2]),
    "with a residual": (moe.weighted_sum, stock_sum, SHAPES[:3]),
    "with the norm": (lambda *x: moe.weighted_sum_rms_norm(*x, 1e-3), stock_norm, SHAPES),
    "add_rms_norm": (
        lambda *x: add_rms_norm(*x, 1e-3),
        lambda x, residual, gain: (x + residual, mx.fast.rms_norm(x + residual, gain, 1e-3)),
        [(3, 24), (3, 24), (24,)],
    ),
}


@pytest.fixture(params=OPS)
def op(request):
    ours, stock, shapes = OPS[request.param]
    inputs = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    mx.eval(inputs)
    return ours, stock, inputs


def listed(outputs):
    return [outputs] if isinstance(outputs, mx.array) else list(outputs)


def test_op_is_one_primitive(op):
    ours, _, inputs = op
    assert primitives(*listed(ours(*inputs))) in (["SiluMul"], ["WeightedSum"], ["AddRmsNorm"])


def test_gradients_are_those_of_stock_mlx(backend, op):
    ours, stock, inputs = op

    def loss(function):
        return lambda *x: sum(mx.sin(y).sum() for y in listed(function(*x)))

    for argnums in (tuple(range(len(inputs))), (1,)):
        got, expected = (listed(mx.grad(loss(f), argnums)(*inputs)) for f in (ours, stock))
        assert max(map(distance, got, expected)) < 1e-4


def test_jvp_is_that_of_stock_mlx(backend, op):
    ours, stock, inputs = op
    directions = [mx.cos(x) for x in inputs]
    got, expected = (mx.jvp(f, inputs, directions)[1] for f in (ours, stock))
    assert max(map(distance, got, expected)) < 1e-4


def test_gradients_have_the_dtypes_of_their_inputs(backend):
    experts, weights = normal(3, 4, 24, dtype=mx.bfloat16), normal(3, 4)
    gradients = mx.grad(lambda *x: moe.weighted_sum(*x).sum(), (0, 1))(experts, weights)
    assert [g.dtype for g in gradients] == [mx.bfloat16, mx.float32]
    assert distance(gradients[1], experts.astype(mx.float32).sum(-1)) < 1e-5


@pytest.mark.parametrize("shapeless", [False, True])
def test_compiled_op_gives_the_eager_bits(backend, op, shapeless):
    ours, _, inputs = op
    compiled = mx.compile(ours, shapeless=shapeless)
    for arguments in (inputs, [x[:2] if x.ndim > 1 else x for x in inputs]):
        assert all(map(same_bits, listed(compiled(*arguments)), listed(ours(*arguments))))


def test_compile_keeps_apart_norms_with_different_eps(backend):
    def both(*x):
        return moe.weighted_sum_rms_norm(*x, 0.0)[1] - moe.weighted_sum_rms_norm(*x, 9.0)[1]

    assert mx.compile(both)(*(normal(*shape) for shape in SHAPES)).all()


def test_vmap_over_any_input_equals_a_loop(backend, op):
    ours, _, inputs = op
    for mapped, x in enumerate(inputs):
        axes = [-1 if i == mapped else None for i in range(len(inputs))]
        one, other, both = (
            [*inputs[:mapped], y, *inputs[mapped + 1 :]] for y in (x, -x, mx.stack([x, -x], -1))
        )
        looped = map(mx.stack, zip(listed(ours(*one)), listed(ours(*other)), strict=True))
        assert all(map(same_bits, listed(mx.vmap(ours, tuple(axes))(*both)), looped))


def test_qwen3_moe_example_gives_the_stock_logits(device):
    example = runpy.run_path(str(ROOT / "examples/qwen3_moe.py"))
    model, tokens = example["small_model"](), mx.arange(24).reshape(2, 12)
    expected, logits = model(tokens), example["forward"](model, tokens)
    assert [primitives(logits).count(name) for name in ("Route", "Experts", "AddRmsNorm")] == [
        3
    ] * 3
    assert distance(logits, expected) < 1e-3
