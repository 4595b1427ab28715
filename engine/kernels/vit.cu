// What lies between a ViT's matrix products, each in one pass over memory. A warp takes a token.
// The macros WIDTH and HIDDEN are the stream's and the MLP's widths, and multiples of 8. With FP8,
// a result is divided by a scale of its token's own, and stored in 8 bits.
#include "floats.h"

#ifdef __CUDACC__
constexpr int LANES = 32;

template <typename Combine>
ROUTINE float across_lanes(float value, Combine combine) {
  for (int step = LANES / 2; step; step /= 2) value = combine(value, __shfl_xor_sync(~0u, value, step));
  return value;
}
#else
constexpr int LANES = 1;

template <typename Combine>
inline float across_lanes(float value, Combine) { return value; }
#endif

template <typename T>
struct alignas(16) Eight {
  T at[8];
};
struct alignas(8) EightBytes {
  u16 pairs[4];
};

constexpr int STREAM_TURNS = (WIDTH / 8 + LANES - 1) / LANES;
constexpr int HIDDEN_TURNS = (HIDDEN / 8 + LANES - 1) / LANES;

// Unrolled, so that a lane's share of the token stays in registers.
#define EACH_PART(turns, width)                           \
  _Pragma("unroll") for (int turn = 0; turn < turns; turn++) \
    if (const int part = turn * LANES + lane; width % (8 * LANES) == 0 || part < width / 8)
#define EACH_OF_EIGHT _Pragma("unroll") for (int i = 0; i < 8; i++)

template <int TURNS, int SIZE>
ROUTINE void store(const Eight<u16> (&values)[TURNS], i64 token, int lane, void* out, float* scales) {
  if (!FP8) {
    EACH_PART(TURNS, SIZE) ((Eight<u16>*)out)[token * (SIZE / 8) + part] = values[turn];
    return;
  }
  float most = 1e-12f;
  EACH_PART(TURNS, SIZE) EACH_OF_EIGHT most = fmaxf(most, fabsf(widened(values[turn].at[i])));
  most = across_lanes(most, [](float a, float b) { return fmaxf(a, b); });
  if (!lane) scales[token] = most / FP8_MOST;
  const float factor = FP8_MOST / most;
  EACH_PART(TURNS, SIZE) {
    const u16* at = values[turn].at;
    EightBytes bytes;
    EACH_OF_EIGHT if (i % 2)
      bytes.pairs[i / 2] = fp8_pair(widened(at[i - 1]) * factor, widened(at[i]) * factor);
    ((EightBytes*)out)[token * (SIZE / 8) + part] = bytes;
  }
}

// The layer norm of `stream` plus an offset. With FP8, `update` is first added to `stream`, if given.
// `constants` has the offset, the weight and the bias, and then the epsilon.
KERNEL normalise(Eight<u16>* __restrict__ stream, const Eight<u16>* __restrict__ update,
                 const Eight<float>* __restrict__ constants, void* out, float* scales, i64 tokens) {
  FOR_EACH(index, tokens * LANES) {
    const i64 token = index / LANES, first = token * (WIDTH / 8);
    const int lane = index % LANES;
    auto add = [](float a, float b) { return a + b; };
    Eight<u16> held[STREAM_TURNS];
    EACH_PART(STREAM_TURNS, WIDTH) held[turn] = stream[first + part];
    if (FP8 && update) {
      EACH_PART(STREAM_TURNS, WIDTH) {
        const Eight<u16> more = update[first + part];
        EACH_OF_EIGHT held[turn].at[i] = narrowed(widened(held[turn].at[i]) + widened(more.at[i]));
        stream[first + part] = held[turn];
      }
    }
    float values[STREAM_TURNS][8], sum = 0, squares = 0;
    EACH_PART(STREAM_TURNS, WIDTH) {
      const Eight<float> offset = constants[part];
      EACH_OF_EIGHT sum += values[turn][i] = widened(held[turn].at[i]) + offset.at[i];
    }
    const float mean = across_lanes(sum, add) / WIDTH;
    EACH_PART(STREAM_TURNS, WIDTH) EACH_OF_EIGHT {
      values[turn][i] -= mean;
      squares += values[turn][i] * values[turn][i];
    }
    const float epsilon = constants[3 * WIDTH / 8].at[0];
    const float factor = 1 / sqrtf(across_lanes(squares, add) / WIDTH + epsilon);
    EACH_PART(STREAM_TURNS, WIDTH) {
      const Eight<float> weight = constants[WIDTH / 8 + part], bias = constants[2 * WIDTH / 8 + part];
      EACH_OF_EIGHT held[turn].at[i] = narrowed(values[turn][i] * factor * weight.at[i] + bias.at[i]);
    }
    store<STREAM_TURNS, WIDTH>(held, token, lane, out, scales);
  }
}

// A fit that is within 3e-5 of GELU. The usual tanh form is 5e-4 off, which doubles a ViT's error.
ROUTINE float gelu(float x) {
  const float square = fminf(x * x, 36);
  return x * sigmoid(x * (1.5950158f + square * (0.074011293f - 0.00070303375f * square)));
}

// With GATED it is SwiGLU, of twice as many inputs. Otherwise it is GELU.
KERNEL activate(const Eight<u16>* __restrict__ inputs, void* out, float* scales, i64 tokens) {
  FOR_EACH(index, tokens * LANES) {
    const i64 token = index / LANES, first = token * (HIDDEN / 8) * (1 + GATED);
    const int lane = index % LANES;
    Eight<u16> held[HIDDEN_TURNS];
    EACH_PART(HIDDEN_TURNS, HIDDEN) {
      const Eight<u16> gates = inputs[first + part], values = inputs[first + GATED * HIDDEN / 8 + part];
      EACH_OF_EIGHT {
        const float x = widened(gates.at[i]);
        held[turn].at[i] = narrowed(GATED ? x * sigmoid(x) * widened(values.at[i]) : gelu(x));
      }
    }
    store<HIDDEN_TURNS, HIDDEN>(held, token, lane, out, scales);
  }
}

KERNEL quantise(const Eight<u16>* __restrict__ inputs, void* out, float* scales, i64 tokens) {
  FOR_EACH(index, tokens * LANES) {
    const i64 token = index / LANES;
    const int lane = index % LANES;
    Eight<u16> held[STREAM_TURNS];
    EACH_PART(STREAM_TURNS, WIDTH) held[turn] = inputs[token * (WIDTH / 8) + part];
    store<STREAM_TURNS, WIDTH>(held, token, lane, out, scales);
  }
}
