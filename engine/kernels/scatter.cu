// Copies many rectangles in one launch. A launch for each would cost more than decoding them.
#include "portable.h"

constexpr int LANES = 32;  // The threads that share a row.

struct Rectangle {
  const u8* source;
  u8* target;
  i64 bytes, rows, copied_bytes, copied_rows;  // What is not copied gets the fill.
};

KERNEL scatter(const Rectangle* table, i64 count, i64 most_rows, i64 source_stride,
               i64 target_stride, i64 fill) {
  FOR_EACH(index, count * most_rows * LANES) {
    const Rectangle part = table[index / LANES / most_rows];
    const i64 y = index / LANES % most_rows;
    for (i64 x = index % LANES; y < part.rows && x < part.bytes; x += LANES) {
      const bool copied = y < part.copied_rows && x < part.copied_bytes;
      part.target[y * target_stride + x] = copied ? part.source[y * source_stride + x] : fill;
    }
  }
}
