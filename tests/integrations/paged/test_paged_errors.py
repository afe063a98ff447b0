"""What a paged cache refuses."""

import copy

import mlx.core as mx
import pytest

from architectures import decode
from mlx_fused import accelerate
from paged_caches import PAGED, go_on, merged, prompted
from small_models import LAYERS, assert_close, tokens


@pytest.mark.parametrize("order", [1, -1])
def test_batch_of_paged_and_stock_caches_is_refused(windowed, order):
    for first, second in zip(*[prompted(model, 3) for model in windowed][::order], strict=True):
        with pytest.raises(ValueError, match="both paged caches and others"):
            first.merge([first, second])
        batch = first.merge([first])
        with pytest.raises(ValueError, match="both paged caches and others"):
            batch.extend(second.merge([second]))
        assert batch.offset.tolist() == [3]


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"paged": "yes"}, TypeError, "paged must be a bool, but got str"),
        ({"kv_bits": 8}, ValueError, "kv_bits needs paged=True"),
        (PAGED | {"kv_bits": 6}, ValueError, "kv_bits must be None, 4 or 8, but got 6"),
        (PAGED | {"kv_bits": 8.0}, ValueError, "kv_bits must be None, 4 or 8, but got 8.0"),
        (PAGED | {"kv_group_size": 32}, ValueError, "kv_group_size needs kv_bits"),
        (PAGED | {"kv_bits": 8, "kv_group_size": 16}, ValueError, "32, 64 or 128, but got 16"),
        (PAGED | {"kv_bits": 8}, ValueError, r"kv_group_size must divide the head size \(32\)"),
    ],
)
def test_wrong_option_is_refused_by_name_and_changes_nothing(models, options, kind, message):
    classes = [type(module) for module in models[1].modules()]
    with pytest.raises(kind, match=rf"^\[accelerate\] .*{message}"):
        accelerate(models[1], **options)
    assert [type(module) for module in models[1].modules()] == classes
    assert decode(models[1])[1]["PagedAttention"] == LAYERS


def test_what_a_paged_cache_cannot_do_is_refused_by_name(models):
    model = models[1]
    cache = prompted(model, 3)
    with pytest.raises(ValueError, match=r"cannot be updated inside mx\.compile"):
        mx.compile(lambda x: model(x, cache=cache))(tokens(1, 1))
    with pytest.raises(ValueError, match="has 1 sequences, but got keys for 2"):
        model(tokens(2, 1), cache=cache)
    with pytest.raises(ValueError, match="left_padding"):
        merged([cache, cache])[0].prepare(left_padding=[1, 0])
    with pytest.raises(ValueError, match="cannot be assigned"):
        cache[0].keys = mx.zeros_like(cache[0].keys)
    assert_close(go_on(model, cache, 0), go_on(models[0], prompted(models[0], 3), 0))


@pytest.mark.parametrize(
    "use",
    [
        lambda cache: cache.update_and_fetch(*mx.ones((2, 1, 2, 1, 32))),
        lambda cache: cache.trim(1),
        lambda cache: cache.to_dense(),
        lambda cache: cache.merge([cache]),
        copy.deepcopy,
    ],
)
def test_keys_that_were_changed_in_place_are_refused_at_the_next_use(models, use):
    cache = prompted(models[1], 9)[0]
    mx.eval(cache.keys, cache.values)
    copy.deepcopy(cache)
    cache.values[..., :5, :] = 0
    with pytest.raises(ValueError, match="cannot be assigned, but they were changed in place"):
        use(cache)
