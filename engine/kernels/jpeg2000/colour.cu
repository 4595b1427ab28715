// From an image's three planes to RGB (Annex G), with a thread for each pixel.
#include "layout.h"

ROUTINE int level(float value) { return (int)rintf(clamped(value, -128.0f, 127.0f)) + 128; }

// `regions` are the components'. If the levels are YCbCr, `offsets` has what is added to Y to give
// red, green and blue, by Cb and Cr.
KERNEL colour(const float* planes, i64 samples, i64 images, const Region* regions, i64 halves_across,
              i64 halves_down, i64 mixed, i64 reversible, const short* offsets, u8* out) {
  const u32 width = regions[0].width, height = regions[0].height;
  FOR_EACH(index, images * width * height) {
    const u32 line = (u32)index / width, image = line / height;
    const u32 x = (u32)index - line * width, y = line - image * height;
    const float* own = planes + image * samples;
    const u32 chroma = (y >> halves_down) * regions[1].stride + (x >> halves_across);
    const float first = own[y * width + x];
    const float second = own[regions[1].start + chroma], third = own[regions[2].start + chroma];
    float r = first, g = second, b = third;
    if (mixed && reversible) {
      g = first - floorf((second + third) / 4), r = third + g, b = second + g;
    } else if (mixed) {
      r = first + times(third, 1.402f), b = first + times(second, 1.772f);
      g = first - (times(second, 0.34413f) + times(third, 0.71414f));
    }
    const int levels[3] = {level(r), level(g), level(b)};
    UNROLL for (int c = 0; c < 3; c++) {
      const int at = 3 * (256 * levels[1] + levels[2]) + c;
      out[3 * index + c] = offsets ? clamped(levels[0] + offsets[at], 0, 255) : levels[c];
    }
  }
}
