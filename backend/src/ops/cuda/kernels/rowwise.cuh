// The ops in which no token sees another. They compute in f32, whatever they read and write.
#pragma once

#include "common.cuh"

struct Gather {
    View out, matrix;
    const uint32_t* rows;
};

KERNEL(gather, Place::THREADS, Gather) {
    const Place place(arguments.out);
    if (place.is_outside()) return;
    place.write(arguments.out, place.read(arguments.matrix, arguments.rows[place.row]));
}

struct Add {
    View out, residual, update;
    float scale;
};

KERNEL(add, Place::THREADS, Add) {
    const Place place(arguments.out);
    if (place.is_outside()) return;
    Span sum = place.read(arguments.residual);
    const Span update = place.read(arguments.update);
#pragma unroll
    for (int i = 0; i < SPAN; i++) sum[i] = (sum[i] + update[i]) * arguments.scale;
    place.write(arguments.out, sum);
}

enum Activation : int { SILU, GELU, SIGMOID, EXACT_GELU, RELU };

// Without `value`, it gives the activation alone, unscaled.
struct Gate {
    View out, gate, value;
    float scale;
    Activation activation;
};

INLINE float activate(float x, Activation activation) {
    if (activation == RELU) return x < 0 ? 0 : x;
    if (activation == EXACT_GELU) return 0.5f * x * (1 + erff(0.70710678f * x));
    // GELU's (1 + tanh u) / 2 is the sigmoid of 2u.
    const float opening = sigmoid(activation == GELU ? 1.59576912f * x * (1 + 0.044715f * x * x) : x);
    return activation == SIGMOID ? opening : x * opening;
}

KERNEL(gate, Place::THREADS, Gate) {
    const Place place(arguments.out);
    if (place.is_outside()) return;
    Span result = place.read(arguments.gate);
#pragma unroll
    for (int i = 0; i < SPAN; i++) result[i] = activate(result[i], arguments.activation);
    if (arguments.value.data) {
        const Span value = place.read(arguments.value);
#pragma unroll
        for (int i = 0; i < SPAN; i++) result[i] *= value[i] * arguments.scale;
    }
    place.write(arguments.out, result);
}

// Without `weight` there is no norm, and without `cos` no rotation. `bias` and `gate` may be absent too.
struct Heads {
    View out, x, weight, bias, gate, cos, sin;
    int head_size;
    // Threads that share a head: a power of two, up to a warp.
    int team;
    float epsilon;
    int centered;
};

struct Statistics {
    float mean, scale;
};

// Threads outside the matrix must call this too: a shuffle takes the whole warp.
INLINE Statistics measure(const Heads& heads, const Seat& seat) {
    float total = 0;
    if (heads.centered) {
        for (int column = seat.first; column < seat.length; column += seat.step) {
            const Span x = seat.read(heads.x, seat.row, column);
#pragma unroll
            for (int i = 0; i < SPAN; i++) total += x[i];
        }
        total = team_sum(total, heads.team);
    }
    const float mean = total / heads.head_size;
    float squares = 0;
    for (int column = seat.first; column < seat.length; column += seat.step) {
        const Span x = seat.read(heads.x, seat.row, column);
#pragma unroll
        for (int i = 0; i < SPAN; i++)
            if (column + i < seat.length) squares = fmaf(x[i] - mean, x[i] - mean, squares);
    }
    return {mean, rsqrtf(team_sum(squares, heads.team) / heads.head_size + heads.epsilon)};
}

INLINE Span normalized(const Heads& heads, const Seat& seat, int column, int count, Statistics statistics) {
    Span x = load(heads.x, seat.row, seat.start + column, count);
    if (heads.weight.data) {
        const Span weight = load(heads.weight, 0, column, count);
        const Span bias = heads.bias.data ? load(heads.bias, 0, column, count) : Span{};
#pragma unroll
        for (int i = 0; i < SPAN; i++) x[i] = fmaf((x[i] - statistics.mean) * statistics.scale, weight[i], bias[i]);
    }
    if (heads.gate.data) {
        const Span gate = load(heads.gate, seat.row, seat.start + column, count);
#pragma unroll
        for (int i = 0; i < SPAN; i++) x[i] *= activate(gate[i], SILU);
    }
    return x;
}

KERNEL(heads, Seat::THREADS, Heads) {
    const Seat seat(arguments.out, arguments.head_size, arguments.team);
    const Statistics statistics = arguments.weight.data ? measure(arguments, seat) : Statistics{};
    if (seat.length == 0) return;

    const int row = seat.row, start = seat.start, size = seat.length, first = seat.first, step = seat.step;
    const int pairs = arguments.cos.width;
    for (int column = first; column < pairs; column += step) {
        const int count = pairs - column;
        Span left = normalized(arguments, seat, column, count, statistics);
        Span right = normalized(arguments, seat, pairs + column, count, statistics);
        const Span cos = load(arguments.cos, row, column, count),
                   sin = load(arguments.sin, row, column, count);
#pragma unroll
        for (int i = 0; i < SPAN; i++) {
            const float turned = left[i] * cos[i] - right[i] * sin[i];
            right[i] = right[i] * cos[i] + left[i] * sin[i];
            left[i] = turned;
        }
        store(arguments.out, row, start + column, count, left);
        store(arguments.out, row, start + pairs + column, count, right);
    }
    for (int column = 2 * pairs + first; column < size; column += step) {
        const int count = size - column;
        store(arguments.out, row, start + column, count,
              normalized(arguments, seat, column, count, statistics));
    }
}
