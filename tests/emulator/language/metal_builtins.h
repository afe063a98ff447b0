// What Metal's compiler knows without any #include, spelled in C++ for OpenCL.
#pragma once
#pragma OPENCL EXTENSION cl_khr_fp16 : enable

#define device __global
#define threadgroup __local
#define thread __private
// Keywords in OpenCL, and ordinary names in Metal.
#define global global_
#define local local_

typedef __bf16 bfloat;
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t;
typedef unsigned char uchar, uint8_t;
typedef unsigned short ushort, uint16_t;
typedef unsigned int uint, uint32_t;
typedef unsigned long ulong, uint64_t, size_t;
typedef uint uint2 __attribute__((ext_vector_type(2)));
typedef uint uint3 __attribute__((ext_vector_type(3)));
typedef uint uint4 __attribute__((ext_vector_type(4)));

template <typename To, typename From>
To as_type(From value) {
  return __builtin_bit_cast(To, value);
}

extern "C" threadgroup void* emulator_threadgroup_memory(int id, size_t size);

// Waits for the whole threadgroup. One that orders no memory is only checked to be reached by all.
extern "C" void emulator_barrier(bool orders_memory);
// Waits for the SIMD group, and returns what each lane offered, 32 bytes apart. An absent lane
// offers NaN. The result lasts until the caller next waits.
extern "C" const thread void* emulator_exchange(const thread void* offer, size_t size);
extern "C" uint emulator_lane();
// Fewer than 32 in the last SIMD group of some threadgroups.
extern "C" uint emulator_lanes();
extern "C" void emulator_fail(const constant char* why);
