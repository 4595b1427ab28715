// Finding each code-block's bytes (B.9, B.10), and gathering them for the arithmetic decoder.
#include "layout.h"

constexpr int SOT = 0xFF90, SOP = 0xFF91, EPH = 0xFF92, SOD = 0xFF93, EOC = 0xFFD9;
constexpr int PLT = 0xFF58, COM = 0xFF64;

struct Span {
  i64 start, length, first_word;
};

// What one layer adds to a code-block.
struct Part {
  int start, length;
};

// Once it is not `sound`, it gives only zeros, which end every loop.
struct Stream {
  const u8* data;
  int length, at = 0, end = 0;  // `end` is that of the tile-part.
  int tile_parts = 0, byte = 0, bits_left = 0;
  bool sound = true;

  ROUTINE u32 peek(int offset, int count, int limit) {
    u32 value = 0;
    if (offset + count > limit - at) return 0;
    for (int n = 0; n < count; n++) value = value << 8 | data[at + offset + n];
    return value;
  }

  ROUTINE void skip(u32 count) {
    sound &= count <= (u32)(end - at);
    if (sound) at += count;
  }

  // A.4.2. Markers that would change how the tile is coded are left to the CPU.
  ROUTINE void begin_tile_part() {
    const u32 stated = peek(6, 4, length), total = peek(11, 1, length);
    sound &= peek(0, 2, length) == SOT && peek(2, 4, length) == 10 << 16;
    sound &= stated <= (u32)(length - at) && (int)peek(10, 1, length) == tile_parts;
    sound &= !total || (int)total > tile_parts;
    if (!sound) return;
    end = stated ? at + stated : length - 2, tile_parts++;
    skip(12);
    for (u32 kind; kind = peek(0, 2, end), sound && (kind == PLT || kind == COM);) {
      const u32 count = peek(2, 2, end);
      skip(2 + count);
      sound = sound && count > 3 && (kind == COM || data[at - 1] < 0x80);  // Its last length is whole.
    }
    sound &= peek(0, 2, end) == SOD;
    skip(2);
  }

  // B.10.1. A byte that follows 0xFF has only seven bits.
  ROUTINE int bit() {
    if (!bits_left) {
      bits_left = byte == 0xFF ? 7 : 8;
      sound &= at < end;
      byte = sound ? data[at++] : 0;
    }
    return byte >> --bits_left & sound;
  }

  ROUTINE int bits(int count) {
    int value = 0;
    while (count--) value = 2 * value + bit();
    return value;
  }

  ROUTINE void end_header() {
    skip(byte == 0xFF);
    byte = bits_left = 0;
  }
};

// B.10.2. The leaf's value if it is under `limit`, and else `limit`. A node holds twice the least
// that its value can be, plus one if that is its value.
ROUTINE int read_tag(Stream& in, const Group& group, u8* nodes, int x, int y, int limit) {
  int value = 0;
  for (int level = group.levels; level >= 0; level--) {
    const int across = ((group.across - 1) >> level) + 1, down = ((group.down - 1) >> level) + 1;
    u8& node = nodes[(y >> level) * across + (x >> level)];
    bool known = node & 1;
    if (value < node >> 1) value = node >> 1;
    while (!known && value < limit) known = in.bit(), value += !known;
    node = 2 * value + known, nodes += across * down;
  }
  return value < limit ? value : limit;
}

// Table B.4.
ROUTINE int read_passes(Stream& in) {
  if (!in.bit()) return 1;
  if (!in.bit()) return 2;
  if (const int more = in.bits(2); more < 3) return 3 + more;
  if (const int more = in.bits(5); more < 31) return 6 + more;
  return 37 + in.bits(7);
}

// B.10.4 to B.10.7. Returns how many bytes the packet has for this code-block.
ROUTINE int read_length(Stream& in, const Group& group, u8* nodes, int number, int layer,
                        int most_planes, Coded& coded) {
  const int x = number % group.across, y = number / group.across;
  if (coded.passes ? !in.bit() : read_tag(in, group, nodes, x, y, layer + 1) > layer) return 0;
  if (!coded.passes) {
    coded.planes = most_planes - read_tag(in, group, nodes + group.nodes, x, y, most_planes);
    coded.length_bits = 3;
  }
  const int passes = read_passes(in);
  while (in.bit()) coded.length_bits++;
  const int length_bits = coded.length_bits + 31 - leading_zeros(passes);
  coded.passes += passes;
  in.sound &= coded.passes <= 3 * coded.planes - 2 && length_bits < 31;
  return in.sound ? in.bits(length_bits) : 0;
}

// A thread for each image. The outputs begin as zeros, and a refused image ends up with no passes.
KERNEL read_packets(const u8* data, const Span* spans, i64 images, const Packet* packets,
                    i64 packet_count, const Group* groups, const CodeBlock* blocks, i64 block_count,
                    i64 layers, i64 has_sop, i64 has_eph, u8* all_nodes, i64 node_count,
                    Coded* all_coded, Part* all_parts, u8* refused) {
  FOR_EACH(image, images) {
    Stream in = {data + spans[image].start, (int)spans[image].length};
    auto coded = [&](int block) -> Coded& { return all_coded[block * images + image]; };
    for (int number = 0; number < packet_count && in.sound; number++) {
      const Packet packet = packets[number];
      auto part = [&](int block) -> Part& {
        return all_parts[(block * images + image) * layers + packet.layer];
      };
      while (in.sound && in.at == in.end) in.begin_tile_part();
      if (has_sop && in.peek(0, 2, in.end) == SOP) in.skip(6);
      const int end_group = in.bit() ? packet.end_group : packet.first_group;
      int first_block = 0, end_block = 0;
      for (int g = packet.first_group; g < end_group; g++) {
        const Group group = groups[g];
        u8* nodes = all_nodes + image * node_count + group.first_node;
        if (g == packet.first_group) first_block = group.first_block;
        end_block = group.first_block + group.across * group.down;
        for (int b = group.first_block; b < end_block && in.sound; b++) {
          Coded so_far = coded(b);
          const int n = b - group.first_block;
          part(b).length = read_length(in, group, nodes, n, packet.layer, blocks[b].planes, so_far);
          coded(b) = so_far;
        }
      }
      in.end_header();
      if (has_eph) in.sound &= in.peek(0, 2, in.end) == EPH, in.skip(2);
      for (int b = first_block; b < end_block && in.sound; b++) {
        part(b).start = in.at;
        in.skip(part(b).length);
        if (in.sound) coded(b).bytes += part(b).length;
      }
    }
    in.sound &= in.at == in.end && in.peek(0, 2, in.length) == EOC;
    refused[image] = !in.sound;
    int word = spans[image].first_word;
    for (int b = 0; b < block_count; b++) {
      if (!in.sound) coded(b) = {};
      coded(b).first_word = word;
      word += (coded(b).bytes + 2) / 3;
    }
  }
}

// C.3.4. A byte after 0xFF adds seven bits, and perhaps a carry. Ones follow the last byte.
KERNEL gather(const u8* data, const Span* spans, i64 images, i64 block_count, i64 layers,
              const Coded* coded, const Part* parts, u32* words, u8* refused) {
  FOR_EACH(index, block_count * images) {
    const u8* stream = data + spans[index % images].start;
    u32* word = words + coded[index].first_word;
    u32 value = 0, bits = 0, last = 0;
    for (int layer = 0; layer < layers && coded[index].bytes; layer++) {
      const Part part = parts[index * layers + layer];
      for (int n = 0; n < part.length; n++) {
        const u32 byte = stream[part.start + n], more = last == 0xFF ? 7 : 8;
        if (last == 0xFF && byte > 0x8F) refused[index % images] = 1;  // A marker.
        value = (value << more) + byte, bits += more, last = byte;
        if (bits > 16) *word++ = bits << COUNT_SHIFT | value, value = bits = 0;
      }
    }
    if (bits) *word = 24u << COUNT_SHIFT | (((value + 1) << (24 - bits)) - 1);
  }
}
