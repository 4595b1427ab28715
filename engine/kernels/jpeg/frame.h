// What the images of one launch have in common. `decoder.py` fills it in.
#pragma once
#include "portable.h"

// A unit is 8 x 8 samples of one component. An MCU has `across` x `down` units of the first
// component, and then one of each of the others.
struct Frame {
  int width, height, across, down, ycbcr;
  int mcus_across, mcus_down, units_in_mcu, units;
  int restart_units;  // Between two restart markers, or 0.
  int period;         // After this many units, the same Huffman tables follow again.
  int zigzag[64];     // Each coefficient's place in its unit, in the order that they are coded.
  int steps[3][64];   // The quantisation steps, by place.
};

ROUTINE int component_of(const Frame& frame, int unit_in_mcu) {
  return clamped(unit_in_mcu - (frame.units_in_mcu - 3), 0, 2);
}

// Where an image keeps a unit's DC difference. Each component's lie together, in order.
ROUTINE int dc_place(const Frame& frame, int unit) {
  const int mcu = unit / frame.units_in_mcu, within = unit - mcu * frame.units_in_mcu;
  const int firsts = frame.units_in_mcu - 2, mcus = frame.mcus_across * frame.mcus_down;
  return within < firsts ? mcu * firsts + within : within * mcus + mcu;
}
