// The two 16-bit types, which compute as floats.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

struct Half {
    _Float16 value;

    Half() = default;
    Half(float x) : value(x) {}
    operator float() const { return value; }
};

struct BrainFloat {
    uint16_t bits;

    BrainFloat() = default;
    BrainFloat(float x) {
        uint32_t wide;
        memcpy(&wide, &x, sizeof(wide));
        bits = std::isnan(x) ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
    }
    operator float() const {
        const uint32_t wide = uint32_t{bits} << 16;
        float x;
        memcpy(&x, &wide, sizeof(x));
        return x;
    }
};
