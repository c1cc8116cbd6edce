// Widens FP8 weights for a product.
#pragma once

#include "common.cuh"

// How many columns of a row share a scale. A span never crosses from one block into the next.
constexpr int FP8_BLOCK = 128;

struct Dequantize {
    View out, scales;
    // As many as `out` has values, with no gaps between rows.
    const uint8_t* codes;
};

// With its bits moved to an f32's places, an e4m3 value is 2^120 times too small, subnormal or not.
INLINE float from_fp8(uint32_t code) {
    return __uint_as_float((code & 0x80) << 24 | (code & 0x7f) << 20) * 0x1p120f;
}

KERNEL(dequantize, Place::THREADS, Dequantize) {
    const Place place(arguments.out);
    if (place.is_outside()) return;
    const uint8_t* from = arguments.codes + (int64_t)place.row * arguments.out.width + place.column;
    uint64_t codes = 0;
    if (place.count >= SPAN && (uintptr_t)from % SPAN == 0) {
        codes = *(const uint64_t*)from;
    } else {
#pragma unroll
        for (int i = 0; i < SPAN; i++)
            if (i < place.count) codes |= (uint64_t)from[i] << 8 * i;
    }
    const float scale = *arguments.scales.at<float>(place.row, place.column / FP8_BLOCK, 1);
    Span weights;
#pragma unroll
    for (int i = 0; i < SPAN; i++) weights[i] = from_fp8((uint32_t)(codes >> 8 * i)) * scale;
    place.write(arguments.out, weights);
}
