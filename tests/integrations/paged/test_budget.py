"""kv_memory and cache_stats."""

import copy

import mlx.core as mx
import pytest
from mlx_lm.models.cache import make_prompt_cache

from mlx_fused import PrefixCache, accelerate, cache_stats
from mlx_fused._integrations.mlx_lm.paged import budget
from paged_caches import KINDS, TOKEN, go_on, pair_of, prompted
from small_models import assert_close, small, tokens

GIB = 2**30


def test_statistics_count_a_shared_block_once(models):
    model = models[1]
    assert cache_stats(model)["pool_bytes"] == 0
    prefix = prompted(model, 64)
    copies = [copy.deepcopy(prefix) for _ in range(3)]
    for seed, cache in enumerate(copies):
        mx.eval(go_on(model, cache, seed))
    mx.synchronize()
    stats = cache_stats(model)
    assert stats["used_bytes"] == (64 + 3 * 16) * TOKEN
    assert stats["used_bytes"] < stats["pool_bytes"] < stats["limit_bytes"]


@pytest.mark.parametrize("kind", KINDS)
def test_step_that_cannot_fit_names_the_sizes_and_writes_nothing(device, kind):
    stock, model = pair_of(kind, kv_memory=400 * TOKEN)
    cache = prompted(model, 30)
    mx.synchronize()
    before = cache_stats(model)
    with pytest.raises(MemoryError, match=rf"needs \d+ bytes, but kv_memory is {400 * TOKEN}"):
        model(tokens(1, 900), cache=cache)
    assert cache_stats(model) == before
    assert_close(go_on(model, cache, 0), go_on(stock, prompted(stock, 30), 0), 1e-3)


@pytest.mark.parametrize("options", [{}, {"kv_bits": 8, "kv_group_size": 32}])
@pytest.mark.usefixtures("exact_memory")
def test_memory_stays_within_the_budget_while_the_pools_grow(device, options):
    """Writes alone, so that nothing but the pools takes memory."""
    limit, model = 2**24, small(num_hidden_layers=8)
    accelerate(model, paged=True, kv_memory=limit, **options)
    caches, chunk = make_prompt_cache(model), mx.ones((1, 2, 32, 32))
    mx.eval(chunk)
    mx.synchronize()
    before = mx.get_active_memory()
    mx.reset_peak_memory()

    def fill():
        while True:
            for cache in caches:
                cache.update_and_fetch(chunk, chunk)
            mx.eval([cache.state for cache in caches])

    with pytest.raises(MemoryError):
        fill()
    assert 0.9 * limit < cache_stats(model)["used_bytes"] <= limit
    # MLX's builds for a GPU round each array up to a page.
    arrays = 2 * len(caches) * (3 if options else 1)
    pages = arrays * 2**14 * mx.is_available(mx.Device(mx.gpu))
    assert mx.get_peak_memory() - before < 1.02 * limit + pages


@pytest.mark.parametrize("kind", KINDS)
def test_idle_prefixes_give_way_to_a_step(kind):
    stock, model = pair_of(kind, kv_memory=600 * TOKEN)
    prefixes = PrefixCache(100)
    for seed in range(20):
        prefixes.insert_cache("", tokens(1, 100, seed)[0].tolist(), prompted(model, 100, seed))
        assert cache_stats(model)["pool_bytes"] <= 600 * TOKEN
    assert 1 < len(prefixes) < 20
    kept = [
        bool(prefixes.fetch_nearest_cache("", tokens(1, 101, s)[0].tolist())[0]) for s in (0, 19)
    ]
    assert kept == [False, True]
    assert_close(go_on(model, prompted(model, 200), 0), go_on(stock, prompted(stock, 200), 0), 1e-3)


def test_lower_limit_takes_effect_at_once(models):
    model, prefixes = models[1], PrefixCache()
    for seed in range(8):
        prefixes.insert_cache("", tokens(1, 100, seed)[0].tolist(), prompted(model, 100, seed))
    accelerate(model, paged=True, kv_memory=400 * TOKEN)
    assert 0 < cache_stats(model)["pool_bytes"] <= 400 * TOKEN


@pytest.mark.parametrize(
    ("memory", "weights", "limit"), [(24, 16, 6), (96, 16, 60), (11, 5, 4), (6, 4, 1), (32, 40, 1)]
)
def test_default_leaves_room_for_the_weights_and_a_prompt(monkeypatch, memory, weights, limit):
    monkeypatch.setattr(budget, "device_memory", lambda: memory * GIB)
    assert budget.default_limit(weights * GIB) == limit * GIB


def test_default_goes_by_the_memory_of_the_device(device):
    model = pair_of("dense")[1]
    assert budget.device_memory() / 4 < cache_stats(model)["limit_bytes"] < budget.device_memory()


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"kv_memory": GIB}, ValueError, "kv_memory needs paged=True"),
        ({"paged": True, "kv_memory": "8GB"}, TypeError, "number of bytes, but got str"),
        ({"paged": True, "kv_memory": True}, TypeError, "number of bytes, but got bool"),
        ({"paged": True, "kv_memory": 0}, ValueError, "positive size, but got 0"),
        ({"paged": True, "kv_memory": float("nan")}, ValueError, "positive size, but got nan"),
    ],
)
def test_wrong_limit_is_refused_by_name(options, kind, message):
    with pytest.raises(kind, match=message):
        accelerate(small(), **options)


def test_statistics_need_a_paged_model():
    with pytest.raises(ValueError, match=r"^\[cache_stats\] .*paged=True"):
        cache_stats(small())
