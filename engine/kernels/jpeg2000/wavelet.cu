// One direction of one level of the inverse wavelet (F.3), with a thread for each eight samples.
#include "layout.h"

constexpr int MARGIN = 4, WINDOW = 8 + 2 * MARGIN;

// Table F.4. OpenJPEG scales the high-pass half by this figure, which is 2 / K to five digits.
// Doing the same, and rounding each product, keeps the pixels independent of who decodes them.
constexpr float ALPHA = -1.586134342f, BETA = -0.052980118f, GAMMA = 0.882911075f;
constexpr float DELTA = 0.443506852f, K = 1.230174105f, HIGH_GAIN = 1.625732422f;

// F.3.7. A line is extended by mirroring it about its first and its last sample.
ROUTINE int mirrored(int at, int length) {
  while (at < 0 || at >= length) at = at < 0 ? -at : 2 * (length - 1) - at;
  return at;
}

// Each step is right over a narrower part of the window, and the last over its middle.
ROUTINE void lift(float* v, int first, float weight) {
  UNROLL for (int n = first; n <= WINDOW - first; n += 2) v[n] -= times(v[n - 1] + v[n + 1], weight);
}

// `regions` are the three components'. A line's low-pass half comes before its high-pass half.
KERNEL synthesise(const float* from, float* to, i64 samples, i64 images, const Region* regions,
                  i64 runs_in_region, i64 is_vertical, i64 reversible) {
  FOR_EACH(index, images * 3 * runs_in_region) {
    const u32 plane = (u32)index / (u32)runs_in_region, run = index - plane * runs_in_region;
    const Region region = regions[plane % 3];
    const int length = is_vertical ? region.height : region.width;
    // Neighbouring threads lie side by side in a row.
    const u32 across = is_vertical ? region.width : (region.width + 7) / 8;
    const int line = is_vertical ? run % across : run / across;
    const int first = 8 * (is_vertical ? run / across : run % across);
    if (first < length && line < (is_vertical ? region.width : region.height)) {
      const int step = is_vertical ? region.stride : 1, lows = (length + 1) / 2;
      const i64 start = plane / 3 * samples + region.start + line * (is_vertical ? 1 : region.stride);
      float v[WINDOW];
      int places[WINDOW];
      UNROLL for (int n = 1; n < WINDOW; n++) places[n] = first - MARGIN + n;
      if (first < MARGIN || first + 8 + MARGIN > length)
        UNROLL for (int n = 1; n < WINDOW; n++) places[n] = length > 1 ? mirrored(places[n], length) : 0;
      UNROLL for (int n = 1; n < WINDOW; n++)
        v[n] = from[start + ((places[n] >> 1) + (n & 1 && length > 1 ? lows : 0)) * step];
      if (length > 1 && reversible) {
        UNROLL for (int n = 4; n <= 12; n += 2) v[n] -= floorf((v[n - 1] + v[n + 1] + 2) / 4);
        UNROLL for (int n = 5; n <= 11; n += 2) v[n] += floorf((v[n - 1] + v[n + 1]) / 2);
      } else if (length > 1) {
        UNROLL for (int n = 1; n < WINDOW; n++) v[n] = times(v[n], n & 1 ? HIGH_GAIN : K);
        lift(v, 2, DELTA), lift(v, 3, GAMMA), lift(v, 4, BETA), lift(v, 5, ALPHA);
      }
      store_run(to + start + first * step, step, length - first, v + MARGIN);
    }
  }
}
