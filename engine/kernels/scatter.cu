// Copies many rectangles in one launch. A launch for each would cost more than decoding them.
#include "portable.h"

constexpr int LANES = 32;  // The threads that share a row.

struct Rectangle {
  const u8* source;
  u8* target;
  i64 bytes, rows, copied_bytes, copied_rows;  // What is not copied gets the fill.
};

template <typename T>
ROUTINE void copy_row(const u8* source, u8* target, int lane, int bytes, int copied, T fill) {
  for (int x = lane * sizeof(T); x < bytes; x += LANES * sizeof(T))
    *(T*)(target + x) = x < copied ? *(const T*)(source + x) : fill;
}

KERNEL scatter(const Rectangle* table, i64 count, i64 most_rows, i64 source_stride,
               i64 target_stride, i64 fill) {
  FOR_EACH(index, count * most_rows * LANES) {
    const u32 row = index / LANES, number = row / (u32)most_rows, y = row - number * most_rows;
    const Rectangle part = table[number];
    if (y < part.rows) {
      const int lane = index % LANES, copied = y < part.copied_rows ? part.copied_bytes : 0;
      const u8* source = copied ? part.source + y * source_stride : 0;
      u8* target = part.target + y * target_stride;
      if (((u64)source | (u64)target | part.bytes | copied) % 8 == 0)
        copy_row<u64>(source, target, lane, part.bytes, copied, fill * 0x0101010101010101ULL);
      else
        copy_row<u8>(source, target, lane, part.bytes, copied, fill);
    }
  }
}
