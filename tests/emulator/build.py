"""Links a shader and the runtime into a shared library."""

from concurrent.futures import ThreadPoolExecutor

from toolchain import cached_folder, run, source_digest

from .translate import CLANG, HERE, compile_shader

SANITIZERS = [
    "-fsanitize=address,alignment,array-bounds,shift,signed-integer-overflow",
    "-fno-sanitize-recover=all",
    "-shared-libsan",
]
HOST = ["-std=c++20", "-DNDEBUG", "-Wall", "-Wextra", "-Werror", f"-I{HERE}"]
# compiler-rt has the conversions to bfloat that libgcc 12 lacks.
LINK = ["-shared", "-Wl,-Bsymbolic", "--rtlib=compiler-rt", "--unwindlib=libgcc"]
RUNTIME = ("runtime.cpp", "grid.cpp", "scheduler.cpp", "standalone.cpp")


def flags(sanitize):
    return ["-O1", "-g1", "-fPIC", *(SANITIZERS if sanitize else [])]


def compile_host(sources, folder, sanitize, options=()):
    objects = [folder / f"{source.stem}.o" for source in sources]
    for source, target in zip(sources, objects, strict=True):
        run(CLANG, *HOST, *options, *flags(sanitize), "-c", source, "-o", target)
    return objects


def runtime_objects(sanitize):
    """They are the same for every shader."""
    name = f"emulator-runtime-{'sanitized-' * sanitize}{source_digest('tests/emulator')}"
    sources = [HERE / name for name in RUNTIME]
    folder = cached_folder(name, lambda folder, final: compile_host(sources, folder, sanitize))
    return sorted(folder.glob("*.o"))


def build_library(shader, target, sanitize, options=(), sources=(), host_options=(), libraries=()):
    """`options` go to the shader's preprocessor, and `host_options` to the C++ in `sources`."""
    folder = target.parent
    with ThreadPoolExecutor() as pool:
        parts = [
            pool.submit(compile_shader, shader, folder, flags(sanitize), options),
            pool.submit(runtime_objects, sanitize),
            pool.submit(compile_host, sources, folder, sanitize, host_options),
        ]
    objects = [path for part in parts for path in part.result()]
    run(CLANG, *flags(sanitize), *objects, *LINK, *libraries, "-o", target)


def sanitizer_environment():
    """What a process needs in order to load a sanitized library."""
    runtime = run(CLANG, "-print-file-name=libclang_rt.asan-x86_64.so").strip()
    # Python's frames would crowd a report out of the end of the output.
    options = "detect_leaks=0:protect_shadow_gap=0:print_legend=0:stack_trace_format=%f"
    return {"LD_PRELOAD": runtime, "ASAN_OPTIONS": options}
