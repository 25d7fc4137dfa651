// The activations of activations.py, each with its derivative. A NaN stays one.
#pragma once
#include "vector.h"

typedef struct {
    vector value, slope;
} activated;

INLINE vector magnitude(vector x) { return (vector)((bits)x & 0x7fffffff); }

// e^x for x ≤ 0, as 2^n · e^r with |r| ≤ ln(2)/2. Results that would be near the subnormal range are zero.
INLINE vector exp_negative(vector x) {
    const float rounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    vector shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    vector r = x - n * 0.693359375f + n * 2.12194440e-4f, series = splat(1.0f / 5040);
    const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    UNROLLED for (int i = 0; i < 7; i++) series = series * r + terms[i];
    return where(x < -80.0f, splat(0), series * (vector)(((bits)shifted + 127) << 23));
}

INLINE vector sigmoid(vector x) {
    vector small = exp_negative(-magnitude(x));
    return where(x < 0.0f, small, splat(1)) / (1.0f + small);
}

INLINE activated activate(int64_t function, vector x) {
    switch (function) {
    case SILU: {
        vector open = sigmoid(x), value = x * open;
        return (activated){value, open + value * (1.0f - open)};
    }
    case GELU: {  // Abramowitz and Stegun 26.2.17, which is within 1e-7 of the normal distribution
        vector density = 0.398942280f * exp_negative(-0.5f * x * x), t = 1.0f / (1.0f + 0.2316419f * magnitude(x));
        vector tail =
            t * (0.319381530f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
        vector below = where(x < 0.0f, density * tail, 1.0f - density * tail);
        return (activated){x * below, below + x * density};
    }
    case GELU_TANH: {  // (1 + tanh u) / 2 = sigmoid(2u)
        const float linear = 1.59576912f, cubic = 0.0713548163f;
        vector open = sigmoid(x * (linear + cubic * x * x)), value = x * open;
        return (activated){value, open + value * (1.0f - open) * (linear + 3 * cubic * x * x)};
    }
    case RELU: return (activated){where(x <= 0.0f, splat(0), x), where(x <= 0.0f, splat(0), splat(1))};
    case RELU2: {
        vector positive = where(x <= 0.0f, splat(0), x);
        return (activated){positive * positive, 2.0f * positive};
    }
    default: return (activated){x, splat(1)};
    }
}

// gpt-oss's activation, in which each gate is followed by the value that it multiplies.
typedef struct {
    vector value, gate_slope, up_slope;
} gated;

#define UNZIP(lane, odd) (2 * (lane) + (odd))
#define ZIP(lane, high) (((lane) + (high) * LANES) / 2 + (lane) % 2 * LANES)

// Takes up to `count` pairs from the pair `first` on.
INLINE gated clamped_swiglu(const char *row, int64_t type, int64_t first, int64_t count, float alpha, float limit) {
    const vector a = load(row, type, 2 * first, 2 * count), b = load(row, type, 2 * first + LANES, 2 * count - LANES);
    vector gate = SHUFFLE(a, b, UNZIP, 0), up = SHUFFLE(a, b, UNZIP, 1);
    const mask is_gate_cut = gate > limit, is_up_cut = magnitude(up) > limit;
    gate = where(is_gate_cut, splat(limit), gate);
    up = where(is_up_cut, where(up < 0.0f, splat(-limit), splat(limit)), up) + 1.0f;
    const vector open = sigmoid(alpha * gate), opened = gate * open, slope = open + alpha * opened * (1.0f - open);
    return (gated){up * opened, where(is_gate_cut, splat(0), up * slope), where(is_up_cut, splat(0), opened)};
}

INLINE void store_pairs(char *row, int64_t type, int64_t first, int64_t count, vector evens, vector odds) {
    store(row, type, 2 * first, 2 * count, SHUFFLE(evens, odds, ZIP, 0));
    store(row, type, 2 * first + LANES, 2 * count - LANES, SHUFFLE(evens, odds, ZIP, 1));
}
