// Attention over a piece's ancestors, on tensor cores, with a running softmax and no buffer of scores.
//
// Pieces are often shorter than a tile, so the query heads that share a key head are stacked: slot s of a
// piece is its token s / group and head s % group. A block takes 64 slots and a warp 16. Keys come in
// steps from the newest to the oldest, so that finding their rows is one climb up the tree.
#pragma once

#include "common.cuh"

struct Tile {
    int piece, first_slot;
};

struct Attention {
    View out, queries, keys, values;
    const Piece* pieces;
    const Tile* tiles;
    // By piece, or null. Each holds the positions just before its piece.
    const View *past_keys, *past_values;
    int head_size, group, window;
    float scale;
    // The rows of the pass that `out` is for.
    int first_row, end_row;
};

namespace attention {

constexpr int THREADS = 128, SLOTS = 64;
// Shifts each row by one vector, so that the rows of a tile lie in different banks.
constexpr int PADDING = SPAN;

template <int HEAD, int KEYS, int OUTPUTS>
struct Shared {
    Narrow queries[SLOTS][HEAD + PADDING], keys[KEYS][HEAD + PADDING], values[KEYS][OUTPUTS + PADDING];
};

// One head's key and value at a position. Each call must ask for an earlier position than the last.
struct Cursor {
    int piece;
    const Narrow *key, *value;

    INLINE void seek(const Attention& in, int position) {
        while (position < in.pieces[piece].position && in.pieces[piece].parent >= 0)
            piece = in.pieces[piece].parent;
        const Piece& holder = in.pieces[piece];
        const int size = in.head_size, column = blockIdx.y * size;
        if (position >= holder.position) {
            const int row = holder.first_row + position - holder.position;
            key = in.keys.at<Narrow>(row, column, size);
            value = in.values.at<Narrow>(row, column, size);
        } else {
            // A step may begin before a sliding layer's past. Those keys are hidden, so any row will do.
            const int row = max(0, (int)in.past_keys[piece].height - (holder.position - position));
            key = in.past_keys[piece].at<Narrow>(row, column, size);
            value = in.past_values[piece].at<Narrow>(row, column, size);
        }
    }
};

// The running softmax of one slot, which four neighbouring threads share.
struct Softmax {
    int first_visible, end_visible;
    float highest, sum;

    // Turns the scores of this thread's row `half` into weights, and gives the factor for earlier ones.
    template <int TILES>
    INLINE float weigh(float (&scores)[TILES][4], int half, int first_key, float scale) {
        float top = highest;
#pragma unroll
        for (int i = 0; i < 2 * TILES; i++) {
            const int position = first_key + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
            float& score = scores[i / 2][2 * half + i % 2];
            score = position >= first_visible && position < end_visible ? score * scale : -INFINITY;
            top = fmaxf(top, score);
        }
        top = fmaxf(top, shuffle_xor(top, 1));
        top = fmaxf(top, shuffle_xor(top, 2));
        // While nothing has been visible, ∞ - ∞ must not arise.
        const float shift = top == -INFINITY ? 0 : top, factor = fast_exp2(highest - shift);
        highest = top;
        sum *= factor;
#pragma unroll
        for (int i = 0; i < 2 * TILES; i++) {
            float& score = scores[i / 2][2 * half + i % 2];
            score = fast_exp2(score - shift);
            sum += score;
        }
        return factor;
    }

    INLINE float total() const {
        const float pair = sum + shuffle_xor(sum, 1);
        return pair + shuffle_xor(pair, 2);
    }
};

// scores += this warp's queries · keysᵀ
template <int HEAD, int KEYS, int OUTPUTS>
INLINE void score(float (&scores)[KEYS / 8][4], const Shared<HEAD, KEYS, OUTPUTS>& shared) {
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    // Staging parts a warp's threads, and the instructions on tiles need them together.
    __syncwarp();
#pragma unroll 4
    for (int column = 0; column < HEAD; column += 16) {
        uint32_t queries[4], keys[4];
        load_tiles(queries, &shared.queries[16 * warp + lane % 16][column + lane / 16 * 8]);
#pragma unroll
        for (int tile = 0; tile < KEYS / 8; tile += 2) {
            load_tiles(keys, &shared.keys[8 * tile + lane / 16 * 8 + lane % 8][column + lane / 8 % 2 * 8]);
            multiply_tiles(scores[tile], queries, keys[0], keys[1]);
            multiply_tiles(scores[tile + 1], queries, keys[2], keys[3]);
        }
    }
}

// output += weights · values
template <int HEAD, int KEYS, int OUTPUTS>
INLINE void blend(float (&output)[OUTPUTS / 8][4], const float (&weights)[KEYS / 8][4],
                  const Shared<HEAD, KEYS, OUTPUTS>& shared) {
    const int lane = threadIdx.x % WARP;
#pragma unroll
    for (int key = 0; key < KEYS; key += 16) {
        const float (&left)[4] = weights[key / 8], (&right)[4] = weights[key / 8 + 1];
        const uint32_t packed[4] = {pack(left[0], left[1]), pack(left[2], left[3]), pack(right[0], right[1]),
                                    pack(right[2], right[3])};
#pragma unroll
        for (int tile = 0; tile < OUTPUTS / 8; tile += 2) {
            uint32_t values[4];
            load_transposed_tiles(values, &shared.values[key + lane % 16][8 * tile + lane / 16 * 8]);
            multiply_tiles(output[tile], packed, values[0], values[1]);
            multiply_tiles(output[tile + 1], packed, values[2], values[3]);
        }
    }
}

// Heads are padded to HEAD columns. The grid is tiles by key heads by ranges of OUTPUTS output columns.
template <int HEAD, int KEYS, int OUTPUTS>
INLINE void attend(const Attention& in) {
    using Memory = Shared<HEAD, KEYS, OUTPUTS>;
    Memory& shared = *(Memory*)dynamic_shared_memory(sizeof(Memory));
    const Tile tile = in.tiles[blockIdx.x];
    const Piece piece = in.pieces[tile.piece];
    const int size = in.head_size, first_output = blockIdx.z * OUTPUTS;
    const int slots = min(SLOTS, min(piece.length, in.end_row - piece.first_row) * in.group - tile.first_slot);
    const auto token = [&](int slot) { return (tile.first_slot + slot) / in.group; };
    const auto head = [&](int slot) {
        return (int)blockIdx.y * in.group + (tile.first_slot + slot) % in.group;
    };
    const auto first_visible = [&](int slot) { return max(0, piece.position + token(slot) + 1 - in.window); };
    const auto end_visible = [&](int slot) {
        return piece.position + token(slot) + (piece.bidirectional ? min(piece.length - token(slot), in.window) : 1);
    };

    for (int slot = threadIdx.x / 8; slot < SLOTS; slot += THREADS / 8) {
        const bool real = slot < slots;
        const Narrow* query =
            real ? in.queries.at<Narrow>(piece.first_row + token(slot), head(slot) * size, size) : nullptr;
        stage<HEAD, 8>(shared.queries[slot], query, real ? size : 0, threadIdx.x % 8);
    }

    constexpr int TEAM = THREADS / KEYS;
    const int own_key = threadIdx.x / TEAM, member = threadIdx.x % TEAM, end = end_visible(slots - 1);
    Cursor cursor = {tile.piece, nullptr, nullptr};
    const auto fetch_keys = [&](int first_key) {
        const bool real = first_key + own_key < end;
        if (real) cursor.seek(in, first_key + own_key);
        stage<HEAD, TEAM>(shared.keys[own_key], cursor.key, real ? size : 0, member);
    };

    const int warp_slot = threadIdx.x / WARP * 16, own_slot = warp_slot + threadIdx.x % WARP / 4;
    Softmax softmax[2] = {{first_visible(own_slot), end_visible(own_slot), -INFINITY, 0},
                          {first_visible(own_slot + 8), end_visible(own_slot + 8), -INFINITY, 0}};
    float output[OUTPUTS / 8][4] = {};

    // Values arrive while scores are computed, and the next keys while values are blended.
    const int oldest = first_visible(0) / KEYS * KEYS, newest = (end - 1) / KEYS * KEYS;
    fetch_keys(newest);
    for (int first_key = newest; first_key >= oldest; first_key -= KEYS) {
        await_copies();
        __syncthreads();
        const Narrow* value = cursor.value ? cursor.value + first_output : nullptr;
        stage<OUTPUTS, TEAM>(shared.values[own_key], value, value ? size - first_output : 0, member);
        float scores[KEYS / 8][4] = {};
        if (warp_slot < slots) score(scores, shared);

        await_copies();
        __syncthreads();
        if (first_key > oldest) fetch_keys(first_key - KEYS);
        if (warp_slot >= slots) continue;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const float factor = softmax[half].weigh(scores, half, first_key, in.scale * LOG2_E);
#pragma unroll
            for (int i = 0; i < OUTPUTS / 4; i++) output[i / 2][2 * half + i % 2] *= factor;
        }
        blend(output, scores, shared);
    }

    // The results go out through this warp's own queries, which it has done with, to leave as vectors.
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const float share = 1 / softmax[half].total();
        uint32_t* pairs = (uint32_t*)shared.queries[own_slot + 8 * half] + threadIdx.x % 4;
#pragma unroll
        for (int i = 0; i < OUTPUTS / 8; i++)
            pairs[4 * i] = pack(output[i][2 * half] * share, output[i][2 * half + 1] * share);
    }
    __syncthreads();
    for (int at = threadIdx.x; at < slots * (OUTPUTS / SPAN); at += THREADS) {
        const int slot = at / (OUTPUTS / SPAN), offset = at % (OUTPUTS / SPAN) * SPAN,
                  column = first_output + offset;
        if (column >= size) continue;
        const Span span = unpack(*(const uint4*)&shared.queries[slot][offset]);
        const int row = piece.first_row + token(slot) - in.first_row;
        store(in.out, row, head(slot) * size + column, size - column, span);
    }
}

}  // namespace attention

// Registers hold 256 output columns at most, and some GPUs give a block only 99 KiB of shared memory.
KERNEL(attention_64, attention::THREADS, Attention) { attention::attend<64, 64, 64>(arguments); }
KERNEL(attention_128, attention::THREADS, Attention) { attention::attend<128, 64, 128>(arguments); }
KERNEL(attention_256, attention::THREADS, Attention) { attention::attend<256, 32, 256>(arguments); }
KERNEL(attention_512, attention::THREADS, Attention) { attention::attend<512, 16, 256>(arguments); }
