"""What ``validate=True`` checks. Shapes are checked by then, and nothing is written."""

from typing import Any, NoReturn

import mlx.core as mx

from .._extension import ext
from .rotary import Rotary, table_length
from .types import Pool


def _refuse(op: str, text: str) -> NoReturn:
    raise ValueError(f"[{op}] {text}.")


def _values(op: str, indices: mx.array) -> Any:
    if ext.is_tracing():
        _refuse(
            op,
            "validate=True evaluates the index arrays, so it cannot be used inside a transform "
            "such as mx.compile; validate outside it",
        )
    return indices.tolist()


def _blocks(pool: Pool, layout: str) -> tuple[int, int]:
    """The number of blocks and their size."""
    shape = (pool if isinstance(pool, mx.array) else pool[0]).shape
    return shape[0], 1 if len(shape) == 3 else shape[2 if layout == "HND" else 1]


def _check_position(op: str, token: int, position: int, length: int | None) -> None:
    if length is not None and not 0 <= position < length:
        _refuse(
            op,
            f"positions must lie within the cos/sin table of {length} rows, "
            f"but token {token} has position {position}",
        )


def _claim(op: str, owners: dict[int, int], token: int, slot: int) -> None:
    owner = owners.setdefault(slot, token)
    if owner != token:
        _refuse(
            op,
            f"slots must not be repeated, but token {token} has slot {slot}, as token {owner} has",
        )


def listed_tokens(
    positions: mx.array, slots: mx.array, pool: Pool, layout: str, rotary: Rotary | None
) -> None:
    op = "rope_pool_fused"
    blocks, block_size = _blocks(pool, layout)
    owners: dict[int, int] = {}
    for token, slot in enumerate(_values(op, slots)):
        if slot >= blocks * block_size:
            _refuse(
                op,
                f"slots must be below the pool's size of {blocks * block_size}, "
                f"but token {token} has slot {slot}",
            )
        if slot >= 0:
            _claim(op, owners, token, slot)
    if (length := table_length(rotary)) is not None:
        for token, position in enumerate(_values(op, positions)):
            _check_position(op, token, position, length)


def _check_boundaries(op: str, starts: list[int], tokens: int) -> None:
    """Rows outside every sequence are padding, and no mistake."""
    for index, start in enumerate(starts):
        if index > 0 and start < starts[index - 1]:
            _refuse(
                op,
                f"cu_seqlens must not fall, but cu_seqlens[{index}] is {start}, "
                f"after {starts[index - 1]}",
            )
        if not 0 <= start <= tokens:
            _refuse(
                op,
                f"cu_seqlens must lie between 0 and the {tokens} tokens of k, "
                f"but cu_seqlens[{index}] is {start}",
            )


def ragged_batch(
    tokens: int,
    seqlens: mx.array,
    cu_seqlens: mx.array,
    block_table: mx.array | None,
    cache: Pool,
    layout: str,
    rotary: Rotary | None,
) -> None:
    op = "append_kv"
    blocks, block_size = _blocks(cache, layout)
    starts = _values(op, cu_seqlens)
    _check_boundaries(op, starts, tokens)
    table = None if block_table is None else _values(op, block_table)
    length = table_length(rotary)
    owners: dict[int, int] = {}
    for sequence, held in enumerate(_values(op, seqlens)):
        own_blocks = [sequence] if table is None else table[sequence]
        room = len(own_blocks) * block_size
        for position, token in enumerate(range(starts[sequence], starts[sequence + 1]), held):
            who = f"token {token}, at position {position} of sequence {sequence},"
            if not 0 <= position < room:
                where = "k_cache" if table is None else "block_table"
                _refuse(op, f"{where} has room for {room} tokens a sequence, but {who} is outside")
            block = own_blocks[position // block_size]
            if not 0 <= block < blocks:
                _refuse(
                    op,
                    f"block_table must name one of the cache's {blocks} blocks, "
                    f"but {who} has block {block}",
                )
            _claim(op, owners, token, block * block_size + position % block_size)
            _check_position(op, token, position, length)
