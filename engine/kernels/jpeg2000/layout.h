// The rows of the tables that layout.py makes, and what the packets say of each code-block.
#pragma once
#include "portable.h"

struct Region {
  int start, stride, width, height;
};

// A column is four samples, one above the other. The code-block's scratch memory begins at
// `first_column` and `first_digit`, times the number of images.
struct CodeBlock {
  Region region;
  int orientation, planes;
  float step;
  int first_column, first_digit;
};

// The code-blocks of one subband in one precinct. It has two tag trees, of `nodes` each.
struct Group {
  int first_block, across, down, levels, first_node, nodes;
};

struct Packet {
  int layer, first_group, end_group;
};

// There is one for each code-block and image, in that order. Its bytes are gathered into words, each
// with the bits of three bytes and, from bit `COUNT_SHIFT` up, the number of those bits.
struct Coded {
  int passes, bytes, planes, length_bits, first_word;
};

constexpr int COUNT_SHIFT = 27;

struct alignas(16) Quad {
  float values[4];
};

// The first `count` of eight values, `step` apart. Four at a time is several times as fast.
ROUTINE void store_run(float* out, int step, int count, const float* v) {
  if (step == 1 && count >= 8 && (u64)out % sizeof(Quad) == 0) {
    ((Quad*)out)[0] = {{v[0], v[1], v[2], v[3]}}, ((Quad*)out)[1] = {{v[4], v[5], v[6], v[7]}};
  } else {
    UNROLL for (int n = 0; n < 8; n++) if (n < count) out[n * step] = v[n];
  }
}
