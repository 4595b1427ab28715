// The MQ arithmetic decoder (Annex C).
#pragma once
#include "layout.h"

constexpr int CONTEXTS = 19, FIRST_SIGN = 9, FIRST_REFINEMENT = 14, RUN = 17, UNIFORM = 18;

// For each row of Table C.2 and each more probable symbol: Qe in the upper half, and below it the
// entries that follow a less probable symbol (from bit 8) and a more probable one (from bit 1).
// Bit 0 is the more probable symbol.
struct Estimates {
  u32 entries[94] = {};

  ROUTINE constexpr Estimates() {
    constexpr u32 qe[47] = {0x5601, 0x3401, 0x1801, 0x0AC1, 0x0521, 0x0221, 0x5601, 0x5401,
                            0x4801, 0x3801, 0x3001, 0x2401, 0x1C01, 0x1601, 0x5601, 0x5401,
                            0x5101, 0x4801, 0x3801, 0x3401, 0x3001, 0x2801, 0x2401, 0x2201,
                            0x1C01, 0x1801, 0x1601, 0x1401, 0x1201, 0x1101, 0x0AC1, 0x09C1,
                            0x08A1, 0x0521, 0x0441, 0x02A1, 0x0221, 0x0141, 0x0111, 0x0085,
                            0x0049, 0x0025, 0x0015, 0x0009, 0x0005, 0x0001, 0x5601};
    constexpr u32 after_less[47] = {1,  6,  9,  12, 29, 33, 6,  14, 14, 14, 17, 18, 20, 21, 14, 14,
                                    15, 16, 17, 18, 19, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29,
                                    30, 31, 32, 33, 34, 35, 36, 37, 38, 39, 40, 41, 42, 43, 46};
    for (u32 entry = 0; entry < 94; entry++) {
      const u32 row = entry / 2, symbol = entry & 1, switches = row == 0 || row == 6 || row == 14;
      const u32 after_more = row == 5 ? 38 : row == 13 ? 29 : row >= 45 ? row : row + 1;
      entries[entry] = qe[row] << 16 | (2 * after_less[row] + (symbol ^ switches)) << 8 |
                       (2 * after_more + symbol) << 1 | symbol;
    }
  }
};
TABLE Estimates ESTIMATES;

// The interval `a` and the upper 16 bits of `c` are the standard's registers, but `a` is kept in the
// upper half of its word. Below its 16 bits, `c` has `ahead` more. A thread's contexts lie THREADS
// apart, so that no two threads ever want the same bank of shared memory.
struct Arithmetic {
  const u32* word;
  int words_left;
  u32* contexts;
  u64 c = 0;
  u32 a = 0x80000000, next = 0;
  int ahead = -15;

  ROUTINE void start() {
    for (int n = 0; n < CONTEXTS; n++)  // Table D.7.
      contexts[n * THREADS] = ESTIMATES.entries[2 * (n == UNIFORM ? 46 : n == RUN ? 3 : n ? 0 : 4)];
    fetch(), refill(), refill();
  }

  // A word early, so that it has arrived by the time that it is wanted.
  ROUTINE void fetch() {
    next = 24u << COUNT_SHIFT | 0xFFFFFF;
    if (words_left > 0) next = *word++, words_left--;
  }

  ROUTINE void refill() {
    ahead += next >> COUNT_SHIFT;
    c += (u64)(next & ((1 << COUNT_SHIFT) - 1)) << (48 - ahead);
    fetch();
  }

  // Without branches, since the threads of a warp would take all of them anyway.
  ROUTINE u32 decode(u32 context) {
    const u32 entry = contexts[context * THREADS], qe = entry & 0xFFFF0000, rest = a - qe;
    const bool is_lower = (u32)(c >> 32) < qe, is_less_probable = is_lower != (rest < qe);
    c -= (u64)(is_lower ? 0 : qe) << 32;
    a = is_lower ? qe : rest;
    const int shift = leading_zeros(a);
    if (shift) contexts[context * THREADS] = ESTIMATES.entries[entry >> (is_less_probable ? 8 : 1) & 127];
    a <<= shift, c <<= shift, ahead -= shift;
    if (ahead < 16) refill();
    return (entry & 1) ^ is_less_probable;
  }
};
