"""Type aliases of the public signatures."""

from collections.abc import Sequence
from typing import TypeAlias

import mlx.core as mx

Stream: TypeAlias = mx.Stream | mx.ThreadLocalStream | mx.Device | mx.DeviceType | None

# A pool is an array, or the (packed, scales, biases) of mx.quantize.
Pool: TypeAlias = mx.array | Sequence[mx.array]
