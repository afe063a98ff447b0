"""Quantized products that share an input become one launch, where that is allowed to happen."""

import mlx.core as mx
import mlx.nn as nn
import pytest

from architectures import decode, decode_without_a_cache
from helpers import normal, primitives
from mlx_fused import accelerate
from mlx_fused._integrations.mlx_lm.startup import linear, tune
from small_models import LAYERS, assert_close, small, tokens


def quantized(name="qwen2"):
    model = small(name, intermediate_size=64)
    nn.quantize(model, 32, 4)
    return model


def test_layer_has_four_launches_for_its_products_norms_and_sums(device):
    model = quantized()
    mx.eval(expected := decode_without_a_cache(model))
    report = accelerate(model, tune=False)
    got, graph = decode(model)
    assert (graph["Linear"], graph["QuantizedMatmul"]) == (4 * LAYERS + 1, 0)
    assert report.rules["linear"] == graph["Linear"]
    assert not graph.keys() & {"AddRmsNorm", "RMSNorm", "Rsqrt"}
    assert graph["Add"] <= 1  # On the CPU, the embedding is dequantized with one.
    assert_close(got, expected)


def test_gpu_leaves_many_tokens_to_stock(device):
    accelerate(model := quantized(), tune=False)
    assert "Linear" in primitives(model(tokens(2, 4)))
    assert ("Linear" in primitives(model(tokens(3, 3)))) == (device == "cpu")


def test_metal_keeps_stock_products_unless_ours_were_timed(emulated):
    report = accelerate(model := quantized())
    assert decode(model)[1]["Linear"] == report.rules["linear"] == 0
    assert "has to be clearly faster" in report.left_to_stock["linear"]
    assert decode(model)[1]["AddRmsNorm"] == 2 * LAYERS


def test_metal_does_not_credit_ours_with_a_sum_that_the_next_norm_would_take(emulated):
    products = ((8, linear.Format("affine", 4, 64, False)),)
    alone = linear.Linear(mx.float16, False, 64, products)
    summed = linear.Linear(mx.float16, False, 64, products, has_residual=True)
    first, second = (sorted(primitives(*use.race().stock())) for use in (alone, summed))
    assert first == second


@pytest.mark.usefixtures("fresh_checks")
@pytest.mark.parametrize(("ours", "choice"), [(0.5, "ours"), (0.9, "stock"), (2, "stock")])
def test_metal_takes_ours_only_if_they_are_clearly_faster(emulated, monkeypatch, ours, choice):
    race = linear.Linear.race
    monkeypatch.setattr(tune, "on_gpu", lambda: True)
    monkeypatch.setattr(tune, "_seconds", lambda step: step if isinstance(step, float) else 1.0)
    monkeypatch.setattr(
        linear.Linear, "race", lambda use: race(use)._replace(ours=float(ours), stock=1.0)
    )
    model = quantized()
    mx.eval(expected := decode_without_a_cache(model))
    report = accelerate(model)
    got, graph = decode(model)
    assert {one.choice for one in report.tuning if one.kernel == "linear"} == {choice}
    assert "add_rms_norm" in {one.kernel for one in report.tuning}
    assert graph["Linear"] == report.rules["linear"] == (4 * LAYERS + 1) * (choice == "ours")
    assert_close(got, expected)


class Products(nn.Module):
    def __init__(self, combine):
        super().__init__()
        mx.random.seed(0)
        self.words, self.combine = nn.Embedding(100, 64), combine
        self.layers = [nn.QuantizedLinear(64, 64, index % 2 == 0, 32) for index in range(6)]

    def __call__(self, ids, cache=None):
        return self.combine(self.words(ids), self.layers)


def with_weights_from_a_product(x, layers):
    weights = mx.quantize(layers[0](x).reshape(-1, 64), 32)
    return mx.quantized_matmul(x, *weights, group_size=32)


def with_two_biases(x, layers):
    y = layers[1](x)
    return (y + normal(64)) * (y + normal(64, seed=1))


def untransposed(x, layers):
    one = layers[1]
    return one(x) + mx.quantized_matmul(x, one.weight, one.scales, one.biases, False, 32)


def normed(x, weight=True):
    return mx.fast.rms_norm(x, 1 + normal(64, seed=2) if weight else None, 1e-3)


def with_its_norm_as_the_residual(x, layers):
    h = normed(x)
    return h + layers[0](h)


def with_a_norm_that_others_use(x, layers):
    h = normed(x)
    return layers[0](h) * layers[1](h) * h


def with_a_norm_for_two_launches(x, layers):
    h = normed(x)
    return mx.stack([one(h) for one in layers])


def with_a_product_that_others_use(x, layers):
    y = layers[1](x)
    return (x + y) * y


def added_to_itself(x, layers):
    y = layers[1](x)
    return y + y


# What a model does with its products, and the launches of ours that it gets.
SHAPES = {
    "six on one input": (lambda x, layers: mx.stack([one(x) for one in layers]), 2),
    "one twice": (lambda x, layers: layers[0](x) * layers[0](x), 1),
    "a chain": (lambda x, layers: layers[0](layers[1](x)) * layers[2](x), 2),
    "a residual from another": (lambda x, layers: layers[0](x) + layers[1](x), 2),
    "a residual that comes second": (lambda x, layers: layers[0](x) + x, 1),
    "a residual that is broadcast": (lambda x, layers: x[:, :1] + layers[1](x), 1),
    "a product that is broadcast": (lambda x, layers: x + layers[1](x[:, :1]), 1),
    "a product that others use": (with_a_product_that_others_use, 1),
    "a product added to itself": (added_to_itself, 1),
    "its norm as the residual": (with_its_norm_as_the_residual, 1),
    "a norm that others use": (with_a_norm_that_others_use, 1),
    "a norm for two launches": (with_a_norm_for_two_launches, 2),
    "a norm without weights": (lambda x, layers: layers[0](normed(x, False)), 1),
    "a norm that is reshaped": (
        lambda x, layers: layers[0](normed(x.reshape(-1, 64)).reshape(x.shape)),
        1,
    ),
    "a bias from another": (lambda x, layers: layers[1](x) + layers[3](x)[0, 0], 0),
    "weights from another": (with_weights_from_a_product, 0),
    "two biases": (with_two_biases, 1),
    "a bias in float16": (lambda x, layers: layers[1](x) + normal(64, dtype=mx.float16), 1),
    "not transposed": (untransposed, 1),
}


@pytest.mark.parametrize(("combine", "launches"), SHAPES.values(), ids=SHAPES)
def test_any_graph_of_products_keeps_its_values(device, combine, launches):
    accelerate(model := Products(combine), tune=False)
    got = model(tokens(1, 2))
    assert primitives(got).count("Linear") == launches
    assert_close(got, Products(combine)(tokens(1, 2)))


class StridedProduct(nn.Module):
    def __init__(self, mode):
        super().__init__()
        self.layers = [nn.Linear(96, 70).to_quantized(16 if mode == "nvfp4" else 32, mode=mode)]

    def __call__(self, ids, cache=None):
        return self.layers[0](self.rows(ids))

    def rows(self, ids):
        return mx.sin(ids[..., None] * mx.arange(192.0))[..., ::2]


@pytest.mark.parametrize("mode", ["affine", "mxfp4", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("has_many", [False, True])
def test_each_format_gives_what_its_dequantized_weights_do(device, mode, has_many):
    accelerate(model := StridedProduct(mode), tune=False)
    one, ids = (
        model.layers[0],
        tokens(3, 40) if has_many and device == "cpu" else tokens(1 + has_many, 1),
    )
    got = model(ids)
    assert "Linear" in primitives(got)
    parts = one.weight, one.scales, one.get("biases"), one.group_size, one.bits, mode
    weight, rows = mx.dequantize(*parts, dtype=mx.float32), model.rows(ids)
    with mx.stream(mx.cpu):
        exact = (rows.astype(mx.float64)[..., None, :] * weight).sum(-1) + one.bias
        assert_close(got, exact, 1e-6)
