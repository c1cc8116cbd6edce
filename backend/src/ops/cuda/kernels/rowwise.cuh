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

enum Activation : int { SILU, GELU, SIGMOID };

struct Gate {
    View out, gate, value;
    Activation activation;
};

INLINE float activate(float x, Activation activation) {
    // GELU's (1 + tanh u) / 2 is the sigmoid of 2u.
    const float opening = sigmoid(activation == GELU ? 1.59576912f * x * (1 + 0.044715f * x * x) : x);
    return activation == SIGMOID ? opening : x * opening;
}

KERNEL(gate, Place::THREADS, Gate) {
    const Place place(arguments.out);
    if (place.is_outside()) return;
    const Span opening = place.read(arguments.gate);
    Span value = place.read(arguments.value);
#pragma unroll
    for (int i = 0; i < SPAN; i++) value[i] *= activate(opening[i], arguments.activation);
    place.write(arguments.out, value);
}

// Without `weight` there is no norm, and without `cos` no rotation.
struct Heads {
    View out, x, weight, cos, sin;
    int head_size;
    // Threads that share a head: a power of two, up to a warp.
    int team;
    float epsilon;
};

constexpr int HEADS_THREADS = 128;

INLINE Span normalized(const Heads& heads, int row, int start, int column, int count, float scale) {
    Span x = load(heads.x, row, start + column, count);
    if (heads.weight.data) {
        const Span weight = load(heads.weight, 0, column, count);
#pragma unroll
        for (int i = 0; i < SPAN; i++) x[i] = x[i] * scale * weight[i];
    }
    return x;
}

KERNEL(heads, HEADS_THREADS, Heads) {
    const int size = arguments.head_size, team = arguments.team, per_row = arguments.out.width / size;
    const int head = blockIdx.x * (HEADS_THREADS / team) + threadIdx.x / team;
    const int row = head / per_row, start = head % per_row * size;
    const int first = threadIdx.x % team * SPAN, step = team * SPAN;
    const bool inside = row < arguments.out.height;

    float squares = 0;
    if (arguments.weight.data) {
        for (int column = first; inside && column < size; column += step) {
            const Span x = load(arguments.x, row, start + column, size - column);
#pragma unroll
            for (int i = 0; i < SPAN; i++) squares += x[i] * x[i];
        }
        // Threads outside the matrix are still needed here: a shuffle takes the whole warp.
        for (int lanes = team / 2; lanes > 0; lanes /= 2) squares += shuffle_xor(squares, lanes);
    }
    if (!inside) return;
    const float scale = rsqrtf(squares / size + arguments.epsilon);

    const int pairs = arguments.cos.width;
    for (int column = first; column < pairs; column += step) {
        const int count = pairs - column;
        Span left = normalized(arguments, row, start, column, count, scale);
        Span right = normalized(arguments, row, start, pairs + column, count, scale);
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
              normalized(arguments, row, start, column, count, scale));
    }
}
