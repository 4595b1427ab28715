// Conversions to and from 16 and 8 bits. NVRTC has no headers for them. BF16 chooses the type.
#pragma once
#include "portable.h"

constexpr float FP8_MOST = 448;

#ifdef __CUDACC__
ROUTINE float widened(u16 bits) {
  if (BF16) return __uint_as_float((u32)bits << 16);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

ROUTINE u16 narrowed(float value) {
  u16 bits;
#if BF16
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#endif
  return bits;
}

ROUTINE u16 fp8_pair(float low, float high) {
  u16 bits = 0;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(high), "f"(low));
#endif
  return bits;
}

ROUTINE float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }
#else
// In a format with this many bits of fraction, whose least normal number is 2 ** least.
inline u32 magnitude_bits(float value, int fraction, int least) {
  const int exponent = value && ilogbf(value) > least ? ilogbf(value) : least;
  return ((exponent - least) << fraction) + (u32)rintf(ldexpf(fabsf(value), fraction - exponent));
}

inline float widened(u16 bits) {
  const int fraction = BF16 ? 7 : 10, least = BF16 ? -126 : -14, exponent = (bits & 0x7FFF) >> fraction;
  const int digits = (bits & ((1 << fraction) - 1)) | (exponent > 0) << fraction;
  return ldexpf(bits >> 15 ? -digits : digits, least + exponent - (exponent > 0) - fraction);
}

inline u16 narrowed(float value) {
  return (value < 0) << 15 | (BF16 ? magnitude_bits(value, 7, -126) : magnitude_bits(value, 10, -14));
}

inline u16 fp8_pair(float low, float high) {
  auto one = [](float x) { return (x < 0) << 7 | magnitude_bits(fminf(fabsf(x), FP8_MOST), 3, -6); };
  return one(low) | one(high) << 8;
}

inline float sigmoid(float x) { return 1 / (1 + expf(-x)); }
#endif
