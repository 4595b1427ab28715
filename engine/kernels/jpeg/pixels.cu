// From coefficients to RGB. Each step rounds as libjpeg does, so the pixels are the same.
#include "frame.h"

// No picture gives values this large, and libjpeg-turbo's 16-bit sums would overflow on them.
constexpr int TOO_LARGE = 1 << 14;

struct alignas(16) Row {
  short values[8];
};

// The inverse DCT of eight values that lie `step` apart, with weights of 13 fractional bits.
ROUTINE void inverse_dct(int* v, int step, int shift) {
  const int a = v[step], b = v[3 * step], c = v[5 * step], d = v[7 * step];
  const int odd[4] = {11363 * a + 9633 * b + 6437 * c + 2260 * d,
                      9633 * a - 2259 * b - 11362 * c - 6436 * d,
                      6437 * a - 11362 * b + 2261 * c + 9633 * d,
                      2260 * a - 6436 * b + 9633 * c - 11363 * d};
  const int half = 1 << (shift - 1);
  const int sum = 8192 * (v[0] + v[4 * step]) + half, gap = 8192 * (v[0] - v[4 * step]) + half;
  const int outer = 10703 * v[2 * step] + 4433 * v[6 * step];
  const int inner = 4433 * v[2 * step] - 10704 * v[6 * step];
  const int even[4] = {sum + outer, gap + inner, gap - inner, sum - outer};
  UNROLL for (int n = 0; n < 4; n++) {
    v[n * step] = (even[n] + odd[n]) >> shift;
    v[(7 - n) * step] = (even[n] - odd[n]) >> shift;
  }
}

// Each of an image's three planes has room for all of its MCUs at full size.
ROUTINE int plane_width(const Frame& frame) { return 8 * frame.across * frame.mcus_across; }
ROUTINE i64 plane_size(const Frame& frame) {
  return (i64)plane_width(frame) * 8 * frame.down * frame.mcus_down;
}

// `totals` are the running sums of all the images' DC differences, after a leading 0.
KERNEL transform(const Frame* shared, const Row* coefficients, const i64* totals, i64 images,
                 u8* planes, u8* refused) {
  const Frame& frame = *shared;
  FOR_EACH(index, images * frame.units) {
    const i64 image = index / frame.units;
    const int unit = index - image * frame.units;
    const int mcu = unit / frame.units_in_mcu, within = unit % frame.units_in_mcu;
    const int component = component_of(frame, within);
    const int interval = frame.restart_units ? unit - unit % frame.restart_units : 0;
    const i64* own = totals + image * frame.units;
    const i64 dc = own[dc_place(frame, unit) + 1] -
                   own[dc_place(frame, interval + (component ? within : 0))];

    int v[64];
    bool fits = true;
    auto bounded = [&](int value) {
      fits &= value < TOO_LARGE && value > -TOO_LARGE;
      return clamped(value, -TOO_LARGE, TOO_LARGE);
    };
    UNROLL for (int y = 0; y < 8; y++) {
      Row row = coefficients[index * 8 + y];
      if (!y) row.values[0] = clamped<i64>(dc, -TOO_LARGE, TOO_LARGE);
      UNROLL for (int x = 0; x < 8; x++)
        v[8 * y + x] = bounded(row.values[x] * frame.steps[component][8 * y + x]);
    }
    UNROLL for (int x = 0; x < 8; x++) inverse_dct(v + x, 8, 11);
    UNROLL for (int n = 0; n < 64; n++) v[n] = bounded(v[n]);
    if (!fits) refused[image] = 1;

    int column = mcu % frame.mcus_across, row = mcu / frame.mcus_across;
    if (!component) {
      column = column * frame.across + within % frame.across;
      row = row * frame.down + within / frame.across;
    }
    const int width = plane_width(frame);
    u8* out = planes + (3 * image + component) * plane_size(frame) + 8 * (row * width + column);
    UNROLL for (int y = 0; y < 8; y++) {
      inverse_dct(v + 8 * y, 1, 18);
      u64 levels = 0;
      UNROLL for (int x = 0; x < 8; x++) levels |= (u64)clamped(v[8 * y + x] + 128, 0, 255) << 8 * x;
      *(u64*)(out + y * width) = levels;
    }
  }
}

// Halved components are interpolated, with three parts of the nearer sample to one of the other.
ROUTINE int upsampled(const Frame& frame, const u8* plane, int x, int y) {
  const int width = plane_width(frame);
  if (frame.across == 1) return plane[y * width + x];
  const int near = x / 2, far = clamped(near + (x & 1 ? 1 : -1), 0, (frame.width - 1) / 2);
  const u8* row = plane + (frame.down == 1 ? y : y / 2) * width;
  const int level = 3 * row[near] + row[far];
  if (frame.down == 1) return (level + 1 + (x & 1)) >> 2;
  row = plane + clamped(y / 2 + (y & 1 ? 1 : -1), 0, (frame.height - 1) / 2) * width;
  return (3 * level + 3 * row[near] + row[far] + 8 - (x & 1)) >> 4;
}

KERNEL colour(const Frame* shared, const u8* planes, i64 images, u8* out) {
  const Frame& frame = *shared;
  FOR_EACH(index, images * frame.width * frame.height) {
    const u32 line = (u32)index / frame.width, image = line / frame.height;
    const int x = (u32)index - line * frame.width, y = line - image * frame.height;
    const u8* plane = planes + 3 * image * plane_size(frame);
    int r = plane[y * plane_width(frame) + x];
    int g = upsampled(frame, plane + plane_size(frame), x, y);
    int b = upsampled(frame, plane + 2 * plane_size(frame), x, y);
    if (frame.ycbcr) {  // JFIF's weights, with 16 fractional bits.
      const int luma = (r << 16) + (1 << 15), cb = g - 128, cr = b - 128;
      r = clamped((luma + 91881 * cr) >> 16, 0, 255);
      g = clamped((luma - 22554 * cb - 46802 * cr) >> 16, 0, 255);
      b = clamped((luma + 116130 * cb) >> 16, 0, 255);
    }
    out[3 * index] = r, out[3 * index + 1] = g, out[3 * index + 2] = b;
  }
}
