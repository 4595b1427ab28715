// Resizes, crops, normalises and casts uint8 tiles in one pass, with Pillow's integer arithmetic.
#include "portable.h"

constexpr int BITS = 22;  // Of a weight's fraction.
constexpr int KEPT = 8;   // Of a row's fraction, where it is not rounded.

// A row of `filter` is an output pixel's first input pixel, how many it takes, and their weights.
// `levels` has what each channel's 256 values become. `plane` and `step` give the output's layout.
template <typename T>
ROUTINE void resize(const u8* tiles, T* out, const int* filter, const T* levels, i64 count,
                    int from, int to, int taps, bool rounds, i64 plane, i64 step) {
  FOR_EACH(index, count * to * to) {
    const i64 tile = index / (to * to);
    const int pixel = index - tile * to * to;
    const int* across = filter + pixel % to * (taps + 2);
    const int* down = filter + pixel / to * (taps + 2);
    const u8* row = tiles + ((tile * from + down[0]) * from + across[0]) * 3;
    i64 total[3] = {};
    for (int y = 0; y < down[1]; y++, row += from * 3) {
      int sum[3] = {};
      for (int x = 0; x < across[1]; x++)
        for (int c = 0; c < 3; c++) sum[c] += row[3 * x + c] * across[2 + x];
      for (int c = 0; c < 3; c++) {
        const int level = rounds ? clamped((sum[c] + (1 << (BITS - 1))) >> BITS, 0, 255) << KEPT
                                 : (sum[c] + (1 << (BITS - KEPT - 1))) >> (BITS - KEPT);
        total[c] += (i64)level * down[2 + y];
      }
    }
    for (int c = 0; c < 3; c++) {
      const int level = (total[c] + (1LL << (BITS + KEPT - 1))) >> (BITS + KEPT);
      out[tile * to * to * 3 + pixel * step + c * plane] = levels[256 * c + clamped(level, 0, 255)];
    }
  }
}

#define RESIZE_TO(bytes, T)                                                                      \
  KERNEL resize_##bytes(const u8* tiles, T* out, const int* filter, const T* levels, i64 count,  \
                        i64 from, i64 to, i64 taps, i64 rounds, i64 plane, i64 step) {           \
    resize(tiles, out, filter, levels, count, from, to, taps, rounds, plane, step);              \
  }
RESIZE_TO(1, u8)
RESIZE_TO(2, u16)
RESIZE_TO(4, u32)
