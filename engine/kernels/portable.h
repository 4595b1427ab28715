// Lets the kernels compile for the host too, where the tests run them without a GPU.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

#ifdef __CUDACC__
#define ROUTINE __device__ __forceinline__
#define KERNEL extern "C" __global__ void
#define TABLE __device__ const
#define SHARED __shared__
#define THREAD threadIdx.x
#define UNROLL _Pragma("unroll")
#define FOR_EACH(index, count) \
  if (const i64 index = (i64)blockIdx.x * blockDim.x + threadIdx.x; index < (count))
ROUTINE int leading_zeros(u32 value) { return __clz(value); }
ROUTINE int lowest_bit(u32 value) { return __ffs(value) - 1; }
// A product that is rounded, and not fused with the sum that follows.
ROUTINE float times(float a, float b) { return __fmul_rn(a, b); }
#else
#include <math.h>
#define ROUTINE inline
#define KERNEL extern "C" void
#define TABLE const
#define SHARED
#define THREAD 0
#define UNROLL
#define FOR_EACH(index, count) for (i64 index = 0; index < (count); index++)
ROUTINE int leading_zeros(u32 value) { return __builtin_clz(value); }
ROUTINE int lowest_bit(u32 value) { return __builtin_ctz(value); }
ROUTINE float times(float a, float b) { return a * b; }
#endif

template <typename T>
ROUTINE T clamped(T value, T least, T most) {
  return value < least ? least : value > most ? most : value;
}
