// The causal convolution: each token follows the links to those before it, across pieces. Queries and keys
// are normalised before they leave the registers.
#pragma once

#include "common.cuh"

struct Convolve {
    View out, x, taps;
    // By row: the row of the token before, or ~piece at the start of a piece with no parent in the pass.
    const int* previous;
    // By piece, or null: the inputs ahead of it.
    const View* before;
    // A team takes `key_size` columns, one span for each thread.
    int key_heads, key_size, team;
    float query_weight, key_weight, epsilon;
};

INLINE Span convolved(const Convolve& in, const Seat& seat) {
    Span sum = {};
    int row = seat.row, earlier = in.taps.height - 1;
    for (int tap = in.taps.height - 1; tap >= 0; tap--) {
        Span x;
        if (row >= 0) {
            x = seat.read(in.x, row, seat.first);
            row = in.previous[row];
        } else if (in.before && in.before[~row].data) {
            x = seat.read(in.before[~row], --earlier, seat.first);
        } else {
            break;
        }
        const Span weight = seat.read(in.taps, tap, seat.first);
#pragma unroll
        for (int i = 0; i < SPAN; i++) sum[i] = fmaf(x[i], weight[i], sum[i]);
    }
#pragma unroll
    for (int i = 0; i < SPAN; i++) sum[i] *= sigmoid(sum[i]);
    return sum;
}

KERNEL(convolve, Seat::THREADS, Convolve) {
    const Seat seat(arguments.out, arguments.key_size, arguments.team);
    const bool inside = seat.first < seat.length;
    Span x = inside ? convolved(arguments, seat) : Span{};
    float squares = 0;
#pragma unroll
    for (int i = 0; i < SPAN; i++) squares = fmaf(x[i], x[i], squares);
    squares = team_sum(squares, arguments.team);
    if (!inside) return;
    if (seat.run < 2 * arguments.key_heads) {
        const float weight = seat.run < arguments.key_heads ? arguments.query_weight : arguments.key_weight;
        const float scale = weight * rsqrtf(squares / arguments.key_size + arguments.epsilon);
#pragma unroll
        for (int i = 0; i < SPAN; i++) x[i] *= scale;
    }
    store(arguments.out, seat.row, seat.start + seat.first, seat.length - seat.first, x);
}
