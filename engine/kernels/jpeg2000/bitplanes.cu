// From a code-block's words to its coefficients (Annexes D and E), with a thread for each.
//
// The threads of a warp have the same code-block of different images, chosen to have a like number
// of passes. So they go through the same columns together, and their scratch memory is interleaved.
#include "arithmetic.h"

// A column's state has three bits for each of its rows, from bit 3: it is significant, it is
// negative, and the current plane's first pass has coded it. The first of these is the row's "bit".
// That times 2^12 says it has been refined, and the top four bits are its digits in this plane.
constexpr u32 ROWS = 0b001001001001000;
constexpr int NEGATIVE = 1, VISITED = 2, REFINED = 12, DIGITS = 28;
// A window has three bits (left, centre, right) for each of those rows and one on either side.
constexpr u32 WINDOW_ROWS = 0b001001001001001001;

enum Pass { SIGNIFICANCE, REFINEMENT, CLEANUP };

struct Contexts {
  u8 zero[4][512] = {};  // Table D.1, by orientation and a sample's 3 x 3 part of the window.
  u8 sign[256] = {};     // Tables D.2 and D.3: twice the context, plus whether the sign is flipped.

  ROUTINE constexpr Contexts() {
    for (int n = 0; n < 512; n++) {
      const int across = (n >> 3 & 1) + (n >> 5 & 1), down = (n >> 1 & 1) + (n >> 7 & 1);
      const int d = (n & 1) + (n >> 2 & 1) + (n >> 6 & 1) + (n >> 8 & 1), sides = across + down;
      for (int band = 0; band < 3; band++) {
        const int h = band == 1 ? down : across, v = sides - h;
        zero[band][n] = h == 2 ? 8 : h ? (v ? 7 : d ? 6 : 5) : v ? 2 + v : d < 2 ? d : 2;
      }
      zero[3][n] = d > 2 ? 8 : d == 2 ? 6 + (sides > 0) : 3 * d + (sides < 2 ? sides : 2);
    }
    // Two bits each for above, left, right and below: negative, and significant.
    for (int n = 0; n < 256; n++) {
      constexpr int part[4] = {0, 0, 1, -1};
      const int across = part[n >> 2 & 3] + part[n >> 4 & 3], down = part[n & 3] + part[n >> 6];
      const int both = 3 * ((across > 0) - (across < 0)) + (down > 0) - (down < 0);
      sign[n] = 2 * (FIRST_SIGN + (both < 0 ? -both : both)) + (both < 0);
    }
  }
};
TABLE Contexts TABLES;

struct Neighbours {
  u32 above, own, below;
};

struct Scan {
  Arithmetic in;
  const u8* zero_contexts;
  u32 column, significant, negative;  // The last two are windows.

  ROUTINE void slide(Neighbours right) {
    const u32 flags = (right.own & 3 * ROWS) | (right.above >> 12 & 3) | (right.below & 24) << 12;
    significant = (significant >> 1 & 3 * WINDOW_ROWS) | (flags & WINDOW_ROWS) << 2;
    negative = (negative >> 1 & 3 * WINDOW_ROWS) | (flags & 2 * WINDOW_ROWS) << 1;
  }

  // Here and below, `at` is the number of a row's bit.
  ROUTINE u32 around(int at) { return significant >> (at - 3) & 511; }
  ROUTINE void set_digit(int at, u32 digit) { column |= digit << (DIGITS - 1 + (at * 11 >> 5)); }

  ROUTINE void become_significant(int at) {
    const u32 entry = TABLES.sign[(around(at) & 0xAA) | (negative >> (at - 2) & 0x55)];
    const u32 sign = in.decode(entry >> 1) ^ (entry & 1);
    column |= (1 | sign << NEGATIVE) << at, significant |= 2 << at, negative |= 2 * sign << at;
    set_digit(at, 1);
  }

  // D.3.1 to D.3.4. Only the `rows` of a column lie inside the code-block.
  template <Pass PASS>
  ROUTINE void decode_column(u32 rows) {
    u32 waiting = rows & ~(column >> VISITED) & (PASS == REFINEMENT ? column : ~column);
    bool is_known = false;  // That the first of those turns significant.
    if (PASS == SIGNIFICANCE) {
      const u32 near = (significant | significant >> 1 | significant >> 2) & WINDOW_ROWS;
      waiting &= near | near << 3 | near >> 3;
    }
    if (PASS == CLEANUP && rows == ROWS && !significant) {
      if (!in.decode(RUN)) return;
      const u32 upper = in.decode(UNIFORM), zeros = 2 * upper + in.decode(UNIFORM);
      waiting &= ROWS << 3 * zeros, is_known = true;
    }
    for (; waiting; waiting &= waiting - 1, is_known = false) {
      const int at = lowest_bit(waiting);
      if (PASS == REFINEMENT) {
        const u32 kind = column >> (at + REFINED) & 1 ? 2 : around(at) != 16;
        set_digit(at, in.decode(FIRST_REFINEMENT + kind));
        column |= 1 << (at + REFINED);
      } else if (is_known || in.decode(zero_contexts[around(at)])) {
        become_significant(at);
        if (PASS == SIGNIFICANCE) waiting |= 8 << at & rows & ~column;
      }
      if (PASS == SIGNIFICANCE) column |= 1 << (at + VISITED);
    }
  }

  // Columns lie `images` apart. The cleanup pass ends a plane, and moves its digits to `digits`.
  template <Pass PASS>
  ROUTINE void decode_pass(int width, int height, u32 images, u32* state, u8* digits) {
    const i64 stripe = (i64)width * images;
    for (int top = 0; top < height; top += 4) {
      const u32 rows = ROWS >> 3 * clamped(top + 4 - height, 0, 3) & ROWS;
      auto load = [&](const u32* at, bool exists) -> Neighbours {
        return {exists && top ? at[-stripe] : 0, exists ? *at : 0,
                exists && top + 4 < height ? at[stripe] : 0};
      };
      Neighbours right = load(state, true);
      u32 next = right.own;
      significant = negative = 0;
      slide(right);
      right = load(state + images, width > 1);
      for (int x = 0; x < width; x++, state += images) {
        column = next, next = right.own;
        slide(right);
        right = load(state + 2 * images, x + 2 < width);  // Early, as with the words.
        decode_column<PASS>(rows);
        if (PASS == CLEANUP) {
          *digits = column >> DIGITS, digits += images;
          column &= 3 * ROWS | ROWS << REFINED;
        }
        *state = column;
      }
    }
  }
};

// `by_work` has the code-blocks from the slowest, and `ranked` each one's images, likewise.
// `states` begins as zeros.
KERNEL decode_bitplanes(const CodeBlock* blocks, const int* by_work, i64 block_count,
                        const i64* ranked, i64 images, const Coded* all_coded, const u32* words,
                        u32* states, u8* all_digits) {
  SHARED u32 contexts[CONTEXTS * THREADS];
  FOR_EACH(index, block_count * images) {
    const i64 number = by_work[index / images], rank = index % images;
    const CodeBlock block = blocks[number];
    const Coded coded = all_coded[number * images + ranked[number * images + rank]];
    const int width = block.region.width, height = block.region.height;
    u32* state = states + block.first_column * images + rank;
    u8* digits = all_digits + block.first_digit * images + rank;
    Scan scan = {{words + coded.first_word, (coded.bytes + 2) / 3, contexts + THREAD},
                 TABLES.zero[block.orientation]};
    scan.in.start();
    for (int left = coded.passes; left > 0; left -= 3) {
      scan.decode_pass<CLEANUP>(width, height, images, state, digits);
      digits += width * ((height + 3) / 4) * images;
      if (left > 1) scan.decode_pass<SIGNIFICANCE>(width, height, images, state, digits);
      if (left > 2) scan.decode_pass<REFINEMENT>(width, height, images, state, digits);
    }
  }
}

// E.1.1.2, with a thread for each eight columns. A value is put in the middle of the range that its
// digits leave open. `strips` has each one's code-block, its left and its top.
KERNEL dequantise(const CodeBlock* blocks, const int* strips, i64 strip_count, const i64* ranked,
                  i64 images, const Coded* all_coded, const u32* states, const u8* all_digits,
                  i64 reversible, float* planes, i64 samples) {
  FOR_EACH(index, strip_count * images) {
    const int* strip = strips + 3 * (index / images);
    const i64 number = strip[0], rank = index % images, image = ranked[number * images + rank];
    const CodeBlock block = blocks[number];
    const Coded coded = all_coded[number * images + image];
    const Region region = block.region;
    const int left = strip[1], top = strip[2], whole = (coded.passes + 2) / 3;
    const bool is_partial = coded.passes && coded.passes % 3 != 1;
    const float unit = 1 << (coded.planes - whole - is_partial);
    const i64 columns = region.width * ((region.height + 3) / 4);
    float values[4][8];
    UNROLL for (int x = 0; x < 8; x++) {
      const i64 column = top / 4 * region.width + left + x;
      const u32 state = left + x < region.width ? states[(block.first_column + column) * images + rank] : 0;
      u32 sizes[4] = {};
      for (int plane = 0; plane < whole + is_partial && state; plane++) {
        const i64 at = (block.first_digit + plane * columns + column) * images + rank;
        const u32 digits = plane < whole ? all_digits[at] : state >> DIGITS;
        UNROLL for (int y = 0; y < 4; y++) sizes[y] = 2 * sizes[y] + (digits >> y & 1);
      }
      UNROLL for (int y = 0; y < 4; y++) {
        // If the last pass was a plane's first, older samples lack their digit in that plane.
        const bool lacks = coded.passes % 3 == 2 && !(sizes[y] & 1);
        const float size = sizes[y] ? (sizes[y] + (lacks ? 1.0f : 0.5f)) * unit : 0;
        const float value = reversible ? floorf(size) : size * block.step;
        values[y][x] = state >> (3 * y + 3 + NEGATIVE) & 1 ? -value : value;
      }
    }
    float* out = planes + image * samples + region.start + top * region.stride + left;
    UNROLL for (int y = 0; y < 4; y++)
      if (top + y < region.height) store_run(out + y * region.stride, 1, region.width - left, values[y]);
  }
}
