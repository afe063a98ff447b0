"""Runs an mlx-fused command, and answers each line of its input with the state of the cache.

If FAILING_TOKEN is set, a model raises when it is given that token in a prompt.
"""

import gc
import json
import os
import sys
import threading
from functools import partialmethod

import mlx.core as mx
import mlx.nn as nn

from mlx_fused import PrefixCache
from mlx_fused._integrations.mlx_lm.paged.store import Store
from mlx_fused._integrations.mlx_lm.replay import Status
from mlx_fused._tools.cli import main

most = {"pool_bytes": 0}


def watched(store, *arguments, stock, **options):
    result = stock(store, *arguments, **options)
    if not store.stores.is_lazy:
        most["pool_bytes"] = max(most["pool_bytes"], store.budget.pool_bytes())
    return result


def embed(layer, tokens, stock=nn.Embedding.__call__):
    if tokens.shape[-1] > 3 and (tokens == int(os.environ["FAILING_TOKEN"])).any().item():
        raise ArithmeticError("This token fails.")
    return stock(layer, tokens)


def state():
    (prefixes,) = (x for x in gc.get_objects() if type(x) is PrefixCache)
    budget = next(x.budget for x in gc.get_objects() if type(x) is Store and not x.stores.is_lazy)
    with budget.lock, prefixes._lock:
        nodes = [node for model in prefixes._models.values() for node in model.tree.nodes()]
        kept = {block for node in nodes for lane in node.lanes for block in lane if block}
        kept |= {
            block for node in nodes for one in node.recent.values() for block in one.row.blocks
        }
        return {
            "leaked blocks": sum(store.blocks_in_use() for store in budget.stores) - len(kept),
            "replayed steps": sum(x.replayed_steps for x in gc.get_objects() if type(x) is Status),
            "holds": len(prefixes._holds),
            "sequences": len(prefixes),
            "most pool bytes": most["pool_bytes"],
            "other bytes": mx.get_active_memory() - budget.pool_bytes(),
            "objects": len(gc.get_objects()),
        }


def answer():
    for _ in sys.stdin:
        gc.collect()
        print(json.dumps(state()), flush=True)


if __name__ == "__main__":
    # A replayed step only begins.
    for name in ("begin", "write"):
        setattr(Store, name, partialmethod(watched, stock=getattr(Store, name)))
    if "FAILING_TOKEN" in os.environ:
        nn.Embedding.__call__ = embed
    threading.Thread(target=answer, daemon=True).start()
    sys.exit(main(sys.argv[1:]))
