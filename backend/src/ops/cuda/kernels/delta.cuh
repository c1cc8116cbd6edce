// The gated delta rule, with the state in registers for the whole of a depth-first walk.
//
// A state's columns never mix, so a block takes 32 columns of one head through one range of whole trees.
// Eight threads share two columns, each with 16 of their rows. At a fork a thread leaves its part of the
// state in a slot that only it reads back, so no block waits for another.
#pragma once

#include "common.cuh"

struct Delta {
    View out, queries, keys, values, a, b, rate, bias;
    // States, one below the other. A state is `[value heads · key size, value size]`.
    View slots;
    const Piece* pieces;
    // Walk i takes the pieces from `walks[i]` up to `walks[i + 1]`.
    const int* walks;
    // By piece, or null: the states that come from an earlier pass, and that go to a later one.
    const View *before, *after;
    int key_size, value_size, heads_per_key;
};

namespace delta {

constexpr int THREADS = 128, TEAM = 8, KEY_SIZE = 128, COLUMNS = 2 * THREADS / TEAM, CHUNK = 64;
constexpr int SPANS = KEY_SIZE / (TEAM * SPAN);

// The inputs of consecutive rows, whichever pieces they belong to.
struct alignas(16) Chunk {
    Narrow queries[CHUNK][KEY_SIZE], keys[CHUNK][KEY_SIZE], values[CHUNK][COLUMNS];
    float decay[CHUNK], strength[CHUNK];

    INLINE void fill(const Delta& delta, int first_row, int rows) {
        const int head = blockIdx.y, size = delta.key_size, key_start = head / delta.heads_per_key * size;
        for (int token = threadIdx.x / TEAM; token < rows; token += THREADS / TEAM) {
            const int row = first_row + token, member = threadIdx.x % TEAM;
            stage<KEY_SIZE, TEAM>(queries[token], delta.queries.at<Narrow>(row, key_start, size), size,
                                  member);
            stage<KEY_SIZE, TEAM>(keys[token], delta.keys.at<Narrow>(row, key_start, size), size, member);
        }
        static_assert(THREADS == 2 * CHUNK, "two threads fetch a token's values and gates");
        const int token = threadIdx.x / 2, row = first_row + token, member = threadIdx.x % 2;
        if (token >= rows) return;
        const int column = blockIdx.x * COLUMNS, count = delta.value_size - column;
        const Narrow* from = delta.values.at<Narrow>(row, head * delta.value_size + column, count);
        stage<COLUMNS, 2>(values[token], from, count, member);
        if (member == 0) {
            const float a = widen(*delta.a.at<Narrow>(row, head, 1)) + *delta.bias.at<float>(0, head, 1);
            const float softplus = fmaxf(a, 0) + log1pf(expf(-fabsf(a)));
            decay[token] = expf(-*delta.rate.at<float>(0, head, 1) * softplus);
            strength[token] = sigmoid(widen(*delta.b.at<Narrow>(row, head, 1)));
        }
    }
};

// One thread's part of a state. Rows and columns beyond the real sizes stay zero.
struct State {
    Span columns[2][SPANS];

    static INLINE int first_key(int span) { return (span * TEAM + threadIdx.x % TEAM) * SPAN; }
    static INLINE int first_column() { return threadIdx.x / TEAM * 2; }

    // Calls `visit(value, cell)` for each value, with its cell in state `slot` of `view`, or null.
    template <typename Visit>
    INLINE void with_cells(const Delta& delta, const View& view, int slot, Visit visit) {
        const int top = (slot * gridDim.y + blockIdx.y) * delta.key_size;
#pragma unroll
        for (int i = 0; i < 2 * SPANS * SPAN; i++) {
            const int side = i % 2, span = i / 2 / SPAN, offset = i / 2 % SPAN;
            const int key = first_key(span) + offset, column = blockIdx.x * COLUMNS + first_column() + side;
            const bool real = view.data && key < delta.key_size && column < delta.value_size;
            visit(columns[side][span][offset], real ? view.at<float>(top + key, column, 1) : nullptr);
        }
    }

    // An absent view gives zeros.
    INLINE void restore(const Delta& delta, const View& view, int slot) {
        with_cells(delta, view, slot, [](float& value, float* cell) { value = cell ? *cell : 0; });
    }

    INLINE void save(const Delta& delta, const View& view, int slot) {
        with_cells(delta, view, slot, [](float& value, float* cell) {
            if (cell) *cell = value;
        });
    }

    // Takes in one token. Even threads of a team get the first column's output, and odd ones the second's.
    INLINE float advance(const Chunk& chunk, int token) {
        Span key[SPANS], query[SPANS];
#pragma unroll
        for (int span = 0; span < SPANS; span++) {
            key[span] = unpack(*(const uint4*)&chunk.keys[token][first_key(span)]);
            query[span] = unpack(*(const uint4*)&chunk.queries[token][first_key(span)]);
        }
        const float decay = chunk.decay[token];
        float output[2];
#pragma unroll
        for (int side = 0; side < 2; side++) {
            Span(&column)[SPANS] = columns[side];
            float recalled = dot(column, key);
#pragma unroll
            for (int lanes = 1; lanes < TEAM; lanes *= 2) recalled += shuffle_xor(recalled, lanes);
            const float value = widen(chunk.values[token][first_column() + side]);
            const float correction = (value - decay * recalled) * chunk.strength[token];
#pragma unroll
            for (int i = 0; i < SPANS * SPAN; i++) {
                float& cell = column[i / SPAN][i % SPAN];
                cell = cell * decay + key[i / SPAN][i % SPAN] * correction;
            }
            output[side] = dot(column, query);
        }
        const bool odd = threadIdx.x % 2;
        float sum = (odd ? output[1] : output[0]) + shuffle_xor(odd ? output[0] : output[1], 1);
#pragma unroll
        for (int lanes = 2; lanes < TEAM; lanes *= 2) sum += shuffle_xor(sum, lanes);
        return sum;
    }

    // Four short chains of sums, since the next token waits for the result.
    static INLINE float dot(const Span (&left)[SPANS], const Span (&right)[SPANS]) {
        float sums[4] = {};
#pragma unroll
        for (int i = 0; i < SPANS * SPAN; i++)
            sums[i % 4] += left[i / SPAN][i % SPAN] * right[i / SPAN][i % SPAN];
        return (sums[0] + sums[1]) + (sums[2] + sums[3]);
    }
};

}  // namespace delta

// The grid is column ranges by value heads by walks.
KERNEL(delta_rule, delta::THREADS, Delta) {
    using namespace delta;
    __shared__ Chunk chunk;
    const int first_piece = arguments.walks[blockIdx.z], end_piece = arguments.walks[blockIdx.z + 1];
    const int end_row = arguments.pieces[end_piece - 1].first_row + arguments.pieces[end_piece - 1].length;
    const int column = blockIdx.x * COLUMNS + State::first_column() + threadIdx.x % 2;
    const bool writes = threadIdx.x % TEAM < 2 && column < arguments.value_size;

    State state = {};
    int chunk_start = 0, chunk_end = 0;
    for (int index = first_piece; index < end_piece; index++) {
        const Piece piece = arguments.pieces[index];
        if (piece.parent < 0) {
            state.restore(arguments, arguments.before ? arguments.before[index] : View{}, 0);
        } else if (piece.restore_slot >= 0) {
            state.restore(arguments, arguments.slots, piece.restore_slot);
        }

        for (int row = piece.first_row, piece_end = row + piece.length; row < piece_end;) {
            if (row >= chunk_end) {
                chunk_start = row;
                chunk_end = min(row + CHUNK, end_row);
                __syncthreads();
                chunk.fill(arguments, chunk_start, chunk_end - chunk_start);
                await_copies();
                __syncthreads();
            }
            const int stop = min(piece_end, chunk_end);
#pragma unroll 2
            for (; row < stop; row++) {
                const Narrow output = narrow(state.advance(chunk, row - chunk_start));
                if (writes)
                    *arguments.out.at<Narrow>(row, blockIdx.y * arguments.value_size + column, 1) = output;
            }
        }

        if (piece.save_slot >= 0) state.save(arguments, arguments.slots, piece.save_slot);
        if (arguments.after && arguments.after[index].data) state.save(arguments, arguments.after[index], 0);
    }
}
