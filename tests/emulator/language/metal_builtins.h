// What Metal's compiler knows without any #include, spelled in C++ for OpenCL.
#pragma once
#pragma OPENCL EXTENSION cl_khr_fp16 : enable

#define device __global
#define threadgroup __local
#define thread __private
// Keywords in OpenCL, and ordinary names in Metal.
#define global global_
#define local local_

#define METAL_FUNC inline __attribute__((always_inline))

typedef __bf16 bfloat;
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t, ptrdiff_t;
typedef unsigned char uchar, uint8_t;
typedef unsigned short ushort, uint16_t;
typedef unsigned int uint, uint32_t;
typedef unsigned long ulong, uint64_t, size_t;

template <typename T, int N>
using emulator_vec = T __attribute__((ext_vector_type(N)));

#define EMULATOR_VECTORS(T)                           \
  typedef T T##2 __attribute__((ext_vector_type(2))); \
  typedef T T##3 __attribute__((ext_vector_type(3))); \
  typedef T T##4 __attribute__((ext_vector_type(4)))
EMULATOR_VECTORS(char);
EMULATOR_VECTORS(uchar);
EMULATOR_VECTORS(short);
EMULATOR_VECTORS(ushort);
EMULATOR_VECTORS(int);
EMULATOR_VECTORS(uint);
EMULATOR_VECTORS(long);
EMULATOR_VECTORS(ulong);
EMULATOR_VECTORS(half);
EMULATOR_VECTORS(bfloat);
EMULATOR_VECTORS(float);

// OpenCL has no constructors for vectors, so respell.py turns `int2(x, y)` into a call of `make`.
template <typename Vector>
struct emulator_constructor;

template <typename T, int N>
struct emulator_constructor<emulator_vec<T, N>> {
  static constexpr emulator_vec<T, N> make(T all = T(0)) { return all; }

  template <typename U>
  static constexpr emulator_vec<T, N> make(emulator_vec<U, N> other) {
    return __builtin_convertvector(other, emulator_vec<T, N>);
  }

  template <typename First, typename Second, typename... Rest>
  static constexpr emulator_vec<T, N> make(First first, Second second, Rest... rest) {
    static_assert(2 + sizeof...(Rest) == N, "a vector needs one scalar for each component");
    return {T(first), T(second), T(rest)...};
  }
};

// OpenCL does not convert an object to an offset here, as C++ does.
template <typename T, typename Offset>
        T * thread &
    operator+=(T * thread & pointer, Offset offset) {
  return pointer += ptrdiff_t(offset);
}

template <typename To, typename From>
To as_type(From value) {
  return __builtin_bit_cast(To, value);
}

extern "C" threadgroup void* emulator_threadgroup_memory(int id, size_t size);

// Waits for the whole threadgroup. One that orders no memory is only checked to be reached by all.
extern "C" void emulator_barrier(bool orders_memory);
// Waits for the SIMD group, and returns what each lane offered, 32 bytes apart. An absent lane
// offers NaN. The result lasts until the caller next waits.
extern "C" const thread char* emulator_exchange(const thread void* offer, size_t size);
extern "C" uint emulator_lane();
// Fewer than 32 in the last SIMD group of some threadgroups.
extern "C" uint emulator_lanes();
extern "C" void emulator_fail(const constant char* why);
