// From an image's coded bytes to its coefficients, with a thread for each short piece of them.
//
// A thread cannot know where its piece's first code begins, so it guesses. Huffman codes fall into
// step by themselves, so it mostly ends in the right state all the same. In each round, a thread
// starts again from the state in which the piece before it ended. One thread for each image then
// mends what is still out of step, and a last pass writes the coefficients.
#include "frame.h"

constexpr int QUICK_BITS = 10;
// Codes that repeat, as in a large blank area, may never fall into step. A core is then faster.
constexpr int MOST_MENDED = 64;
constexpr int RESTART = 0xD0, END_OF_IMAGE = 0xD9, NO_MORE_BYTES = 0x100;

// By a stream's next bits: 256 times the code's length, plus its symbol. It is 0 for no code.
struct Codes {
  u16 quick[1 << QUICK_BITS], all[1 << 16];
};

struct Span {
  i64 start, length;
};

// Between two codes. The next one begins `bit` bits into the next piece.
struct State {
  u32 bit : 8, coefficient : 8, phase : 8, restarted : 1, ended : 1;
};

ROUTINE bool differ(State a, State b) {
  return a.bit != b.bit || a.coefficient != b.coefficient || a.phase != b.phase ||
         a.restarted != b.restarted || a.ended != b.ended;
}

// The bits of a piece and a few more, without the zero that follows each 0xFF.
struct Bits {
  const u8* data;
  int length, at, end;
  u64 bits = 0;
  int held = 0, beyond = 0;  // Bits in hand, and bits that were taken from the next piece.
  int marker = 0;            // The one at `at`, which no bit is taken past.

  ROUTINE void fill() {
    while (held < 32 && !marker) {
      const bool escaped = at < length && data[at] == 0xFF;
      marker = at + escaped >= length ? NO_MORE_BYTES : escaped ? data[at + 1] : 0;
      if (marker) return;
      bits |= (u64)data[at] << (56 - held);
      held += 8, beyond += at < end ? 0 : 8, at += 1 + escaped;
    }
  }
  ROUTINE void drop(int count) { bits <<= count, held -= count; }
};

struct Walked {
  State end;
  int units;
  bool sound;
};

// `unit` is the one in which the piece begins. It, and `sound`, count only if it WRITES.
template <bool WRITES>
ROUTINE Walked walk(const Frame& frame, const Codes* codes, const u8* data, int length, int piece,
                    State start, int unit, short* coefficients, int* differences) {
  if (start.ended) return {start, 0, true};
  const int first = piece * PIECE_BYTES, first_unit = unit;
  const bool is_escaped = piece && first <= length && data[first - 1] == 0xFF;
  Bits in = {data, length, first + is_escaped, first + PIECE_BYTES};
  int k = start.coefficient, phase = start.phase;
  bool restarted = start.restarted, ended = false, sound = true;
  in.fill();
  in.drop(clamped<int>(start.bit, 0, in.held));

  for (in.fill(); in.held > in.beyond || in.at < in.end; in.fill()) {
    const Codes& table = codes[2 * component_of(frame, phase) + (k > 0)];
    int code = table.quick[in.bits >> (64 - QUICK_BITS)];
    if (!code) code = table.all[in.bits >> 48];
    const int code_bits = code >> 8, zeros = code >> 4 & 15, size = code & 15;

    if (in.marker && (!code || code_bits + size > in.held)) {
      sound &= in.held < 8 && !k && !restarted;
      in.drop(in.held);
      if (in.at >= in.end) break;  // The marker is the next piece's.
      if (ended = in.marker < RESTART || in.marker > RESTART + 7; ended) {
        sound &= in.marker == END_OF_IMAGE && unit == frame.units;
        break;
      }
      sound &= frame.restart_units && in.marker == RESTART + ((unit / frame.restart_units - 1) & 7);
      in.at += 2, in.marker = k = phase = 0, restarted = true;
      continue;
    }

    if (WRITES) {
      const int interval = frame.restart_units;
      if (!k) sound &= restarted == (interval && unit && unit % interval == 0);
      sound &= code && unit < frame.units && (!size || k + zeros < 64);
      if (!sound) break;
      if (size) {
        const int raw = in.bits << code_bits >> (64 - size);
        const int value = raw >> (size - 1) ? raw : raw + 1 - (1 << size);
        if (k) coefficients[(i64)unit * 64 + frame.zigzag[k + zeros]] = value;
        else differences[dc_place(frame, unit)] = value;
      }
    }
    in.drop(code ? code_bits + size : 1);
    restarted = false;
    k = k && !size && zeros < 15 ? 64 : k + zeros + 1;
    if (k >= 64) k = 0, unit++, phase = phase + 1 < frame.period ? phase + 1 : 0;
  }
  const u32 bit = ended ? 0 : in.beyond - in.held;
  return {{bit, (u32)k, (u32)phase, restarted, ended}, unit - first_unit, sound};
}

// `starts` has the state from which each piece was last walked, and `counts` the units it ended.
KERNEL guess(const Frame* frame, const Codes* codes, const u8* data, const Span* spans, i64 images,
             i64 pieces, i64 round, State* starts, const State* ended, State* ends, int* counts) {
  FOR_EACH(index, images * pieces) {
    const Span span = spans[index / pieces];
    const int piece = index % pieces;
    const State start = round && piece ? ended[index - 1] : State{};
    if (round && !differ(start, starts[index])) {
      ends[index] = ended[index];
    } else {
      const Walked walked =
          walk<false>(*frame, codes, data + span.start, span.length, piece, start, 0, 0, 0);
      starts[index] = start, ends[index] = walked.end, counts[index] = walked.units;
    }
  }
}

KERNEL mend(const Frame* frame, const Codes* codes, const u8* data, const Span* spans, i64 images,
            i64 pieces, State* starts, const State* ends, int* counts, u8* refused) {
  FOR_EACH(image, images) {
    const Span span = spans[image];
    State start = {};
    for (i64 piece = 0, index = image * pieces, mended = 0; piece < pieces; piece++, index++) {
      State end = ends[index];
      if (differ(start, starts[index])) {
        if (!start.ended && ++mended > MOST_MENDED) {
          refused[image] = 1;
          break;
        }
        const Walked walked =
            walk<false>(*frame, codes, data + span.start, span.length, piece, start, 0, 0, 0);
        starts[index] = start, end = walked.end, counts[index] = walked.units;
      }
      start = end;
    }
  }
}

// `totals` are the running sums of `counts`, within each image. The outputs begin as zeros.
KERNEL write_coefficients(const Frame* frame, const Codes* codes, const u8* data, const Span* spans,
                          i64 images, i64 pieces, const State* starts, const int* totals,
                          short* coefficients, int* differences, u8* refused) {
  FOR_EACH(index, images * pieces) {
    const i64 image = index / pieces, first = image * frame->units;
    const int piece = index % pieces, unit = piece ? totals[index - 1] : 0;
    const Walked walked =
        walk<true>(*frame, codes, data + spans[image].start, spans[image].length, piece,
                   starts[index], unit, coefficients + first * 64, differences + first);
    if (!walked.sound || (piece == pieces - 1 && !walked.end.ended)) refused[image] = 1;
  }
}
