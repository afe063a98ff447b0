"""Bundle the Metal shaders into self-contained sources.

Xcode's compiler gets one source with all families when the package is built. A C++ header embeds
one source for each family, which MLX compiles at its first use when there was no such compiler.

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
    shared += [root / "kernels/common/indices.h", root / "kernels/common/floats.h"]
    code = re.sub(r"//.*|\s", "", "".join(path.read_text(encoding="ascii") for path in shared))
    return "mlx_fused_interface_" + hashlib.sha256(code.encode()).hexdigest()[:16]


def bundle(root: Path, folder: Path) -> None:
    marker = interface_kernel(root)
    families = [path.parent.name for path in sorted(root.glob("kernels/*/kernels.metal"))]

    def source_of(*names: str) -> str:
        seen: set[str] = set()
        return "".join(inline(root, f"kernels/{name}/kernels.metal", seen) for name in names)

    files = {f"{name}.metal": source_of(name) for name in families}
    entries = "".join(
        f'{{"{name}", R"{DELIMITER}({source_of(name)}){DELIMITER}"}},\n' for name in families
    )
    files["mlx_fused.metal"] = f"{source_of(*families)}\n[[kernel]] void {marker}() {{}}\n"
    files["mlx_fused_shaders.h"] = (
        "#pragma once\n"
        f'constexpr const char* kInterfaceKernel = "{marker}";\n'
        f"constexpr struct {{ const char *family, *text; }} kShaderSources[] = {{\n{entries}}};\n"
    )
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text, encoding="ascii")


if __name__ == "__main__":
    bundle(Path(sys.argv[1]), Path(sys.argv[2]))
