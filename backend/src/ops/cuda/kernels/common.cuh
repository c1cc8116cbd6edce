// What the kernels share: matrices, a pass's pieces, and memory access eight values at a time.
//
// Any size and alignment works. Eight whole, aligned values move as vectors, and others one by one.
#pragma once

// The bits of an f16 or a bf16.
typedef uint16_t Narrow;

constexpr int WARP = 32;
constexpr int SPAN = 8;
constexpr float LOG2_E = 1.44269504f;

// A matrix of 16-bit values or f32, or a range of a matrix's columns. It is absent if `data` is null.
struct View {
    void* data;
    int stride, height, width, is_f32;

    // The first of `count` values.
    template <typename T>
    INLINE T* at(int row, int column, int count) const {
        EXPECT(data && is_f32 == (sizeof(T) == 4));
        EXPECT(row >= 0 && row < height && column >= 0 && column + count <= width);
        return (T*)data + (int64_t)row * stride + column;
    }
};

// An index of -1 is none.
struct Piece {
    int first_row, length, position, parent, bidirectional;
};

struct Span {
    float values[SPAN];

    INLINE float& operator[](int i) { return values[i]; }
    INLINE float operator[](int i) const { return values[i]; }
};

INLINE float widen(Narrow x) { return unpack_pair(x).x; }

INLINE Narrow narrow(float x) { return (Narrow)pack(x, 0); }

INLINE float sigmoid(float x) { return fast_reciprocal(1 + fast_exp2(-LOG2_E * x)); }

INLINE bool is_vector(const void* first, int count) { return count >= SPAN && (uintptr_t)first % 16 == 0; }

INLINE Span unpack(uint4 bits) {
    const uint32_t pairs[4] = {bits.x, bits.y, bits.z, bits.w};
    Span span;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const float2 pair = unpack_pair(pairs[i]);
        span[2 * i] = pair.x;
        span[2 * i + 1] = pair.y;
    }
    return span;
}

// Up to `count` values, and then zeros.
INLINE Span load(const View& view, int row, int column, int count) {
    Span span;
    if (view.is_f32) {
        const float* from = view.at<float>(row, column, min(count, SPAN));
        if (is_vector(from, count)) {
            const float4 low = ((const float4*)from)[0], high = ((const float4*)from)[1];
            return Span{{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
        }
#pragma unroll
        for (int i = 0; i < SPAN; i++) span[i] = i < count ? from[i] : 0;
    } else {
        const Narrow* from = view.at<Narrow>(row, column, min(count, SPAN));
        if (is_vector(from, count)) return unpack(*(const uint4*)from);
#pragma unroll
        for (int i = 0; i < SPAN; i++) span[i] = i < count ? widen(from[i]) : 0;
    }
    return span;
}

INLINE void store(const View& view, int row, int column, int count, const Span& x) {
    if (view.is_f32) {
        float* to = view.at<float>(row, column, min(count, SPAN));
        if (is_vector(to, count)) {
            ((float4*)to)[0] = float4{x[0], x[1], x[2], x[3]};
            ((float4*)to)[1] = float4{x[4], x[5], x[6], x[7]};
            return;
        }
#pragma unroll
        for (int i = 0; i < SPAN; i++)
            if (i < count) to[i] = x[i];
    } else {
        Narrow* to = view.at<Narrow>(row, column, min(count, SPAN));
        if (is_vector(to, count)) {
            *(uint4*)to = uint4{pack(x[0], x[1]), pack(x[2], x[3]), pack(x[4], x[5]), pack(x[6], x[7])};
            return;
        }
#pragma unroll
        for (int i = 0; i < SPAN; i++)
            if (i < count) to[i] = narrow(x[i]);
    }
}

// Fills WIDTH values of shared memory with the `count` at `from` and then zeros, once `await_copies` and
// a barrier have passed. THREADS threads share the work, and this one is number `thread` of them.
template <int WIDTH, int THREADS>
INLINE void stage(Narrow* to, const Narrow* from, int count, int thread) {
    static_assert(WIDTH % (THREADS * SPAN) == 0, "threads take equal shares");
    if (count >= WIDTH && is_vector(from, count)) {
#pragma unroll
        for (int first = 0; first < WIDTH; first += THREADS * SPAN)
            start_copy(to + first + thread * SPAN, from + first + thread * SPAN);
    } else if (count <= 0) {
#pragma unroll
        for (int first = 0; first < WIDTH; first += THREADS * SPAN)
            *(uint4*)(to + first + thread * SPAN) = uint4{0, 0, 0, 0};
    } else {
#pragma unroll 1
        for (int column = thread; column < WIDTH; column += THREADS)
            to[column] = column < count ? from[column] : 0;
    }
}

// A thread's span of `out`, in a grid where a warp takes 256 columns of a row, and a block 8 rows.
struct Place {
    static constexpr int THREADS = 256;
    int row, column, count;

    INLINE explicit Place(const View& out)
        : row(blockIdx.y * (THREADS / WARP) + threadIdx.x / WARP),
          column((blockIdx.x * WARP + threadIdx.x % WARP) * SPAN),
          count(row < out.height ? out.width - column : 0) {}

    INLINE bool is_outside() const { return count <= 0; }
    INLINE Span read(const View& view, int from_row) const { return load(view, from_row, column, count); }
    INLINE Span read(const View& view) const { return read(view, row); }
    INLINE void write(const View& view, const Span& span) const { store(view, row, column, count, span); }
};

// The sum over `team` neighbouring threads, a power of two. The whole warp must call it.
INLINE float team_sum(float value, int team) {
    for (int lanes = team / 2; lanes > 0; lanes /= 2) value += shuffle_xor(value, lanes);
    return value;
}

// A thread's share of `out`, in a grid where a team takes one run of `size` columns. A row's last run may be short.
struct Seat {
    static constexpr int THREADS = 128;
    int row, run, start, length;
    // This thread takes a span at `first`, and then at every `step` columns of the run.
    int first, step;

    INLINE Seat(const View& out, int size, int team) : first(threadIdx.x % team * SPAN), step(team * SPAN) {
        const int runs = (out.width + size - 1) / size, index = blockIdx.x * (THREADS / team) + threadIdx.x / team;
        row = index / runs;
        run = index % runs;
        start = run * size;
        length = row < out.height ? min(size, out.width - start) : 0;
    }

    INLINE Span read(const View& view, int from_row, int column) const {
        return load(view, from_row, start + column, length - column);
    }
};
