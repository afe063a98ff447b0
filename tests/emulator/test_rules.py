"""Which sources the emulator takes for Metal 3.1."""

import pytest

from emulator.translate import CLANG, InvalidMetal, translate
from toolchain import LLVM, require

LIBRARY = "#include <metal_stdlib>\nusing namespace metal;\n"
COUNTER = "struct A { uint x; uint get() { return x; } uint operator[](uint i) { return x + i; } };"

REFUSED = [
    ("double twice(double x) { return x + x; }", "double"),
    ("long long wide();", "no long long"),
    ("float first(float* x) { return *x; }", "no address space"),
    ("struct A { float first(float* x) thread { return *x; } };", "no address space"),
    ("inline uint down(uint n) { return n ? down(n - 1) : 0; }", "no recursion"),
    ("struct A { uint down(uint n) { return n ? down(n - 1) : 0; } };", "no recursion"),
    (COUNTER + "uint f(device A& a) { return a.get(); }", "only an object in thread memory"),
    (COUNTER + "uint f(threadgroup A* a) { return a->get(); }", "only an object in thread memory"),
    (COUNTER + "uint f(device A& a) { return a[0]; }", "only an object in thread memory"),
    ("struct A { void f() thread {} }; void g(device A& a) { a.f(); }", "object parameter"),
    ("struct A {}; struct B : A {};", "no derived classes"),
    ("struct A { virtual void f(); };", "virtual"),
    ("void f() { goto end; end:; }", "no goto"),
    ("void f() { [] {}(); }", "no lambda"),
    ("bool f() { return noexcept(1); }", "no noexcept"),
    ("float fused(float x) { return metal::fma(x, x, x); }", "undeclared identifier 'metal'"),
    ("bfloat narrow(float x) { return x; }", "bfloat is implicit"),
    ("half narrow(bfloat x) { return x; }", "half"),
    ("float4 f(int4 x) { return x; }", "int4"),
    ("float4 f(float x) { return float4(x, x, x); }", "one scalar for each component"),
    ("int f(int2 a, int2 b) { return (a < b).x; }", "compare each component"),
    ("uint f(uint x) { if constexpr (true) { return x; } }", r"before C\+\+17"),
    ("const uint limit = 4;", "constant address space"),
    (LIBRARY + "bfloat f(bfloat x) { return simd_shuffle_xor(x, 1); }", "no matching function"),
    (LIBRARY + "long f(long x) { return simd_sum(x); }", "no matching function"),
    (LIBRARY + "uint f(uint x) { return max(x, 1); }", "ambiguous"),
    (LIBRARY + "float f(float x) { return max(x, 1); }", "ambiguous"),
    (LIBRARY + "float2 f(simdgroup_float8x8 x) { return x.thread_elements(); }", "float2"),
    ("void f() { threadgroup float x[2]; x[0] = 0; }", "declared in the kernel"),
    ("[[kernel]] int k() { return 0; }", "must return void"),
    ("[[kernel]] void a() {} [[kernel]] void b() { a(); }", "kernel cannot be called"),
    ("namespace n { [[kernel]] void k() {} }", "give it a host_name"),
    ("[[kernel]] void k(uint) {}", "expected a device"),
    ("[[kernel]] void k(thread uint* [[buffer(0)]]) {}", "expected a device"),
    ("[[kernel]] void k(device uint* [[buffer(31)]]) {}", "outside 0 to 30"),
    ("[[kernel]] void k(uint2 x [[thread_index_in_simdgroup]]) { (void)x; }", "expected a device"),
    (
        "[[kernel]] void k(uint3 a [[threadgroup_position_in_grid]],"
        " uint b [[thread_position_in_threadgroup]]) { a += b; (void)a; }",
        "as many components",
    ),
    (
        "constant bool on = true;"
        "[[kernel]] void k(device uint* x [[buffer(0), function_constant(on)]]) { *x = 0; }",
        "must name a function constant",
    ),
    ("void f(uint quad) { (void)quad; }", "reserves the name quad"),
    ("struct complex {};", "reserves the name complex"),
    ("struct A { uint vertex; };", "reserves the name vertex"),
    ("enum Format { float16 };", "reserves the name float16"),
    ("namespace n { typedef uint packed_half8; }", "reserves the name packed_half8"),
]

ACCEPTED = {
    "member functions": COUNTER + "uint f(thread A& a) { return a.get() + a[1] + A{2}.get(); }",
    "qualified member functions": """
        struct A {
          uint x;
          explicit A(uint first) thread : x(first) {}
          thread uint& at() thread { return x; }
          uint get() const thread { return x; }
          uint get() const device { return x; }
          uint get() const constant { return x; }
        };
        uint f(const device A& a, const constant A& b) {
          A c(a.get());
          return c.at() + b.get() + A(1).x;
        }""",
    "copies between address spaces": COUNTER + "void f(device A& a, threadgroup A& b) { a = b; }",
    "vector constructors": "float2 f(half2 x, int y) { return float2(x) + float2(y, 1); }",
    "names that only contain a reserved one": "uint f(uint quadrant) { return quadrant; }",
    "a scoped enumerator named like a type": "enum class Format { float16 };",
    "a pragma for arithmetic": "#pragma METAL fp math_mode(safe)",
}


def check(source, folder):
    require(CLANG, how=LLVM)
    (folder / "shader.metal").write_text(source + "\n")
    translate(folder / "shader.metal", folder)


@pytest.mark.parametrize(("source", "complaint"), REFUSED)
def test_translation_refuses_what_metal_does(tmp_path, source, complaint):
    with pytest.raises(InvalidMetal, match=complaint):
        check(source, tmp_path)


@pytest.mark.parametrize("construct", ACCEPTED)
def test_translation_accepts_what_metal_does(tmp_path, construct):
    check(ACCEPTED[construct] + "\n[[kernel]] void marker() {}", tmp_path)
    assert '"marker"' in (tmp_path / "kernels.cpp").read_text()
