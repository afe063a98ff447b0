"""The releases of MLX that the extension can be built against. The build reads this file too."""

# Set in the environment of a build, this names one of them.
VARIABLE = "MLX_FUSED_MLX"

DEFAULT = "0.32.5"

# For each, a nanobind that shares types with MLX's published wheels. With any other, an mx.array
# cannot cross between MLX's module and ours.
NANOBIND_OF = {
    "0.32.0": "2.13.0",
    "0.32.1": "2.13.0",
    "0.32.2": "2.15.0",
    "0.32.3": "3.1.0",
    "0.32.4": "3.1.0",
    "0.32.5": "3.1.0",
}
