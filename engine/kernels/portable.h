// Lets the kernels compile for the host too, where the tests run them without a GPU.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef long long i64;

#ifdef __CUDACC__
#define ROUTINE __device__ __forceinline__
#define KERNEL extern "C" __global__ void
#define FOR_EACH(index, count) \
  if (const i64 index = (i64)blockIdx.x * blockDim.x + threadIdx.x; index < (count))
#else
#include <math.h>
#define ROUTINE inline
#define KERNEL extern "C" void
#define FOR_EACH(index, count) for (i64 index = 0; index < (count); index++)
#endif

template <typename T>
ROUTINE T clamped(T value, T least, T most) {
  return value < least ? least : value > most ? most : value;
}
