// The gated delta rule, with the state in registers for the whole of a depth-first walk.
//
// A state's columns never mix, so a block takes 16 columns of one head through one walk, which `walks.rs` plans.
// Eight threads share a column, each with 16 of its rows. At a fork a thread leaves its part of the state in a slot
// that only it reads back, so no block waits for another.
//
// The compiler makes several copies of the loop over tokens. Each sum of products is written as `fmaf`, so that all
// the copies round alike, and a token's bits do not depend on which of them takes it.
#pragma once

#include "common.cuh"

// One piece of a walk. A slot of -1 is none.
struct Step {
    int piece;
    // Another walk writes this piece's results, and this one needs only its state.
    int is_replay;
    // Where to find the parent's state, and to leave this piece's for later children.
    int restore_slot, save_slot;
};

struct Delta {
    View out, queries, keys, values, a, b, rate, bias;
    // States, one below the other. A state is `[value heads · key size, value size]`.
    View slots;
    const Piece* pieces;
    const Step* steps;
    // Walk i takes the steps from `walks[i]` up to `walks[i + 1]`.
    const int* walks;
    // By piece, or null: the states that come from an earlier pass, and that go to a later one.
    const View *before, *after;
    int key_size, value_size, heads_per_key;
};

namespace delta {

constexpr int THREADS = 128, TEAM = 8, KEY_SIZE = 128, COLUMNS = THREADS / TEAM, CHUNK = 64;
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
    Span cells[SPANS];

    static INLINE int first_key(int span) { return (span * TEAM + threadIdx.x % TEAM) * SPAN; }
    static INLINE int column() { return blockIdx.x * COLUMNS + threadIdx.x / TEAM; }

    // Calls `visit(value, cell)` for each value, with its cell in state `slot` of `view`, or null.
    template <typename Visit>
    INLINE void with_cells(const Delta& delta, const View& view, int slot, Visit visit) {
        const int top = (slot * gridDim.y + blockIdx.y) * delta.key_size;
#pragma unroll
        for (int i = 0; i < SPANS * SPAN; i++) {
            const int key = first_key(i / SPAN) + i % SPAN;
            const bool real = view.data && key < delta.key_size && column() < delta.value_size;
            visit(cells[i / SPAN][i % SPAN], real ? view.at<float>(top + key, column(), 1) : nullptr);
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

    INLINE void write(const Chunk& chunk, int token) {
        Span key[SPANS];
        fetch(key, chunk.keys[token]);
        const float decay = chunk.decay[token], value = widen(chunk.values[token][threadIdx.x / TEAM]);
        const float correction = fmaf(-decay, recall(key), value) * chunk.strength[token];
#pragma unroll
        for (int i = 0; i < SPANS * SPAN; i++) {
            float& cell = cells[i / SPAN][i % SPAN];
            cell = fmaf(key[i / SPAN][i % SPAN], correction, cell * decay);
        }
    }

    INLINE float read(const Chunk& chunk, int token) const {
        Span query[SPANS];
        fetch(query, chunk.queries[token]);
        return recall(query);
    }

    static INLINE void fetch(Span (&spans)[SPANS], const Narrow (&row)[KEY_SIZE]) {
#pragma unroll
        for (int span = 0; span < SPANS; span++) spans[span] = unpack(*(const uint4*)&row[first_key(span)]);
    }

    // The whole column's product with a key or a query, in four short chains, since the next token waits for it.
    INLINE float recall(const Span (&vector)[SPANS]) const {
        float sums[4] = {};
#pragma unroll
        for (int i = 0; i < SPANS * SPAN; i++)
            sums[i % 4] = fmaf(cells[i / SPAN][i % SPAN], vector[i / SPAN][i % SPAN], sums[i % 4]);
        float sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
#pragma unroll
        for (int lanes = 1; lanes < TEAM; lanes *= 2) sum += shuffle_xor(sum, lanes);
        return sum;
    }
};

}  // namespace delta

// The grid is column ranges by value heads by walks.
KERNEL(delta_rule, delta::THREADS, Delta) {
    using namespace delta;
    __shared__ Chunk chunk;
    const int first_step = arguments.walks[blockIdx.z], end_step = arguments.walks[blockIdx.z + 1];
    const Piece last = arguments.pieces[arguments.steps[end_step - 1].piece];
    const int end_row = last.first_row + last.length;
    const int out_column = blockIdx.y * arguments.value_size + State::column();
    const bool writes = threadIdx.x % TEAM == 0 && State::column() < arguments.value_size;

    State state = {};
    int chunk_start = 0, chunk_end = 0;
    for (int index = first_step; index < end_step; index++) {
        const Step step = arguments.steps[index];
        const Piece piece = arguments.pieces[step.piece];
        if (piece.parent < 0) {
            state.restore(arguments, arguments.before ? arguments.before[step.piece] : View{}, 0);
        } else if (step.restore_slot >= 0) {
            state.restore(arguments, arguments.slots, step.restore_slot);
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
            if (step.is_replay) {
#pragma unroll 2
                for (; row < stop; row++) state.write(chunk, row - chunk_start);
                continue;
            }
#pragma unroll 2
            for (; row < stop; row++) {
                state.write(chunk, row - chunk_start);
                const Narrow output = narrow(state.read(chunk, row - chunk_start));
                if (writes) *arguments.out.at<Narrow>(row, out_column, 1) = output;
            }
        }

        if (step.save_slot >= 0) state.save(arguments, arguments.slots, step.save_slot);
        if (!step.is_replay && arguments.after && arguments.after[step.piece].data)
            state.save(arguments, arguments.after[step.piece], 0);
    }
}
