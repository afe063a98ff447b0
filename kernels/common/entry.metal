// What the Metal entry points of all families share. They are compiled as one source, in which a
// function constant's index may be declared only once.
#pragma once

#include "kernels/common/args.h"

using namespace mlx_fused;

// The fields of a launch's struct of constants, in order.
constant uint constant_0 [[function_constant(0)]];
constant uint constant_1 [[function_constant(1)]];
constant uint constant_2 [[function_constant(2)]];
constant uint constant_3 [[function_constant(3)]];
constant uint constant_4 [[function_constant(4)]];
constant uint constant_5 [[function_constant(5)]];
constant uint constant_6 [[function_constant(6)]];
constant uint constant_7 [[function_constant(7)]];

// Bit i says whether the launch has buffer i. The highest says whether it has threadgroup memory.
constant uint bound [[function_constant(8)]];
constant bool has_threadgroup_memory = (bound & 0x80000000u) != 0;

// clang-format off

// A kernel lists its buffers once, as X(its name, type, name, index, field of its struct of buffers).
// Each is optional, so that the back end need not bind one that a launch does not use.
#define MF_FLAG(owner, Type, name, index, field) \
  constant bool owner##_has_##name = (bound & (1u << uint(index))) != 0;
#define MF_PARAMETER(owner, Type, name, index, field) \
  Type* name [[buffer(index), function_constant(owner##_has_##name)]],
#define MF_COLLECT(owner, Type, name, index, field) \
  buffers.field = owner##_has_##name ? name : nullptr;

// Instantiates a kernel template for each element type, as name_float32 and so on.
#define MF_ENTRY(name, ...) \
  template [[host_name(name)]] [[kernel]] decltype(__VA_ARGS__) __VA_ARGS__;
#define MF_ENTRIES(name, function)                         \
  MF_ENTRY(name "_float32", function<Float32, uint32_t>)   \
  MF_ENTRY(name "_float16", function<Float16, uint16_t>)   \
  MF_ENTRY(name "_bfloat16", function<BFloat16, uint16_t>)

// clang-format on
