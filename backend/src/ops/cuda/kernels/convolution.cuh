// The causal convolution: each token follows the links to those before it, across pieces.
#pragma once

#include "common.cuh"

struct Convolve {
    View out, x, taps;
    // By row: the row of the token before, or ~piece at the start of a piece with no parent in the pass.
    const int* previous;
    // By piece, or null: the inputs ahead of it.
    const View* before;
};

KERNEL(convolve, Place::THREADS, Convolve) {
    const Place place(arguments.out);
    if (place.is_outside()) return;
    Span sum = {};
    int row = place.row, earlier = arguments.taps.height - 1;
    for (int tap = arguments.taps.height - 1; tap >= 0; tap--) {
        Span x;
        if (row >= 0) {
            x = place.read(arguments.x, row);
            row = arguments.previous[row];
        } else if (arguments.before && arguments.before[~row].data) {
            x = place.read(arguments.before[~row], --earlier);
        } else {
            break;
        }
        const Span weight = place.read(arguments.taps, tap);
#pragma unroll
        for (int i = 0; i < SPAN; i++) sum[i] += x[i] * weight[i];
    }
#pragma unroll
    for (int i = 0; i < SPAN; i++) sum[i] *= sigmoid(sum[i]);
    place.write(arguments.out, sum);
}
