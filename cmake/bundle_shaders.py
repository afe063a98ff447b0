"""Bundle the Metal shaders into one self-contained source, and embed it in a C++ header.

Both routes to a Metal library compile this bundle: Xcode's compiler when the package is built,
and MLX at first use when there was no such compiler.

usage: bundle_shaders.py SOURCE_ROOT OUTPUT_FOLDER
"""

import hashlib
import re
import sys
from pathlib import Path

INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)
DELIMITER = "mlx_fused"


def inline(root: Path, name: str, seen: set[str]) -> str:
    """The file's text, with each project header in place of its first #include."""
    if name in seen:
        return ""
    seen.add(name)
    # MLX hands the source to Metal as ASCII.
    text = (root / name).read_text(encoding="ascii").replace("#pragma once\n", "")
    return INCLUDE.sub(lambda include: inline(root, include[1], seen), text)


def interface_kernel(root: Path) -> str:
    """A kernel name that changes with what the host and the shaders have to agree on."""
    shared = sorted(root.glob("kernels/*/args.h")) + sorted(root.glob("kernels/*/*.metal"))
    shared.append(root / "kernels/common/indices.h")
    code = re.sub(r"//.*|\s", "", "".join(path.read_text(encoding="ascii") for path in shared))
    return "mlx_fused_interface_" + hashlib.sha256(code.encode()).hexdigest()[:16]


def bundle(root: Path, folder: Path) -> None:
    marker = interface_kernel(root)
    seen: set[str] = set()
    families = (path.relative_to(root) for path in sorted(root.glob("kernels/*/kernels.metal")))
    source = "".join(inline(root, path.as_posix(), seen) for path in families)
    source += f"\n[[kernel]] void {marker}() {{}}\n"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "mlx_fused.metal").write_text(source, encoding="ascii")
    (folder / "mlx_fused_shaders.h").write_text(
        "#pragma once\n"
        f'constexpr const char* kInterfaceKernel = "{marker}";\n'
        f'constexpr const char* kShaderSource = R"{DELIMITER}({source}){DELIMITER}";\n',
        encoding="ascii",
    )


if __name__ == "__main__":
    bundle(Path(sys.argv[1]), Path(sys.argv[2]))
