"""Stands in for Apple's compiler driver: zig's clang compiles for arm64 macOS, and lld links.

The link is strict. Only symbols of libc++ and libobjc, which have no stubs here, may stay
undefined, so whatever the extension wants from MLX has to be exported by the real libmlx.dylib.

usage: macos_compiler.py ZIG_FOLDER ARGUMENT...
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

HEADERS = Path(__file__).with_name("include")
SYSTEM_SYMBOLS = (
    r"__Z(T[VIST])?N?K?(St|10__cxxabiv1)|__Z(nw|na|dl|da|TI[a-z]$)|___(cxa|gxx|dynamic)_|_objc_"
)


def option(arguments, prefix):
    """Removes `-name value` or `-name=value`, and returns the value."""
    for index, argument in enumerate(arguments):
        if argument.startswith(prefix):
            del arguments[index]
            return argument.removeprefix(prefix) or arguments.pop(index)
    return None


def link(zig, arguments, version, scratch):
    # lld does not know the newest architecture that this stub names.
    stub = (zig / "lib/libc/darwin/libSystem.tbd").read_text()
    (scratch / "libSystem.tbd").write_text(re.sub(r",\s*arm64e\.x1-\w+", "", stub))
    command = ["ld64.lld-19", "-arch", "arm64", "-platform_version", "macos", version, version]
    command += ["-undefined", "error", "--error-limit=0", scratch / "libSystem.tbd"]
    for argument in arguments:
        if argument == "-Xlinker":
            continue  # The argument after it is already as the linker wants it.
        if argument.startswith("-Wl,"):
            command += argument.split(",")[1:]
        elif not re.match(r"-[OD]|-lobjc|-pthread", argument):
            command.append(argument)
    first = subprocess.run(command, capture_output=True, text=True, check=False)
    undefined = re.findall(r"undefined symbol: (\S+)", first.stderr)
    trusted = [
        word for name in undefined if re.match(SYSTEM_SYMBOLS, name) for word in ("-U", name)
    ]
    return subprocess.run([*command, "-demangle", *trusted], check=False).returncode


def main(zig, arguments):
    architecture = option(arguments, "-arch") or "arm64"
    version = option(arguments, "-mmacosx-version-min=") or "26.0"
    with tempfile.TemporaryDirectory() as scratch:
        if "-bundle" in arguments:
            return link(zig, arguments, version, Path(scratch))
        if not {"-c", "-E", "--version"} & set(arguments):
            return 1  # CMake then identifies the compiler from an object file.
        target = f"{architecture.replace('arm64', 'aarch64')}-macos.{version}"
        caches = {"ZIG_GLOBAL_CACHE_DIR": scratch, "ZIG_LOCAL_CACHE_DIR": scratch}
        command = [zig / "zig", "c++", "-target", target, f"-isystem{HEADERS}", "-g0", *arguments]
        return subprocess.run(command, env=os.environ | caches, check=False).returncode


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
