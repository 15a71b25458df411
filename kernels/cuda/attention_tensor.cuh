// FlashAttention-style paged attention on tensor cores. One kernel serves prefill and decode, so that a row
// has the same bits in both.
//
// A warp takes 16 query vectors. In decode most warps have none and only help to fetch; reading the
// pages is the limit there. Values are fetched during the scores, and the next keys during the sums.
#pragma once

#include "attention.cuh"
#include "fragments.cuh"

// One step of the online softmax, for one of the two vectors of which a lane holds a part: turns its scores into
// weights, and rescales its sums so far to the new maximum.
template <unsigned KEY_TILES, unsigned COLUMN_TILES>
__device__ __forceinline__ void online_softmax(float (&scores)[KEY_TILES][4], unsigned half, float& max_score,
                                               float& total, float (&sums)[COLUMN_TILES][4]) {
    float new_max = max_score;
#pragma unroll
    for (unsigned i = 0; i < 2 * KEY_TILES; i++) new_max = fmaxf(new_max, scores[i / 2][2 * half + i % 2]);
    new_max = row_max(new_max);
    const float reference = reference_score(new_max), correction = fast_exp2(max_score - reference);
    float added = 0;
#pragma unroll
    for (unsigned i = 0; i < 2 * KEY_TILES; i++) {
        float& score = scores[i / 2][2 * half + i % 2];
        score = fast_exp2(score - reference);
        added += score;
    }
    max_score = new_max;
    total = fmaf(total, correction, added);
#pragma unroll
    for (unsigned i = 0; i < 2 * COLUMN_TILES; i++) sums[i / 2][2 * half + i % 2] *= correction;
}

// Heads are padded with zeros to SIZE. KEYS slots are taken at a time. COLUMN_WARPS warps share the
// same vectors and divide their output, whose sums would not fit one warp's registers.
template <unsigned SIZE, unsigned KEYS, unsigned COLUMN_WARPS> struct TensorAttention {
    static constexpr unsigned VECTORS = ATTENTION_THREADS / WARP / COLUMN_WARPS * 16;
    static constexpr unsigned COLUMNS = SIZE / COLUMN_WARPS;
    static constexpr unsigned ROW_CHUNKS = SIZE / CHUNK;
    static constexpr unsigned ROWS_AT_ONCE = ATTENTION_THREADS / ROW_CHUNKS;

    const AttentionArgs& args;
    const WorkItem item;
    const Tile<SIZE> queries, keys, values;
    const unsigned lane, first_vector, first_column;
    // These are for the two vectors of which this lane holds a part.
    const Query query[2];
    const Span span[2];
    float max_score[2], total[2] = {}, sums[COLUMNS / 8][4] = {};

    __device__ __forceinline__ explicit TensorAttention(const AttentionArgs& args)
        : args(args), item(args.items[blockIdx.x / args.key_heads]),
          queries{reinterpret_cast<bf16*>(dynamic_shared())}, keys(queries.from_row(VECTORS)),
          values(keys.from_row(KEYS)), lane(threadIdx.x % WARP),
          first_vector(threadIdx.x / WARP / COLUMN_WARPS * 16),
          first_column(threadIdx.x / WARP % COLUMN_WARPS * COLUMNS),
          query{Query(args, first_vector + lane / 4), Query(args, first_vector + lane / 4 + 8)},
          span{query[0].span(args, item), query[1].span(args, item)},
          max_score{minus_infinity(), minus_infinity()} {}

    __device__ __forceinline__ void stage_queries() const {
        const unsigned column = threadIdx.x % ROW_CHUNKS * CHUNK;
        for (unsigned vector = threadIdx.x / ROW_CHUNKS; vector < VECTORS; vector += ROWS_AT_ONCE) {
            const Query staged(args, vector);
            uint4 chunk = make_uint4(0, 0, 0, 0);
            if (staged.row < item.rows && column < args.size) chunk = packed_chunk(staged.values(args, item) + column);
            *reinterpret_cast<uint4*>(queries.at(vector, column)) = chunk;
        }
    }

    __device__ __forceinline__ void fetch(const Tile<SIZE>& tile, const bf16* first_slot) const {
        const unsigned row = threadIdx.x / ROW_CHUNKS, column = threadIdx.x % ROW_CHUNKS * CHUNK;
        const bool present = column < args.size;
        const bf16* from = first_slot + row * slot_stride(args) + (present ? column : 0);
#pragma unroll
        for (unsigned offset = 0; offset < KEYS; offset += ROWS_AT_ONCE) {
            copy_async(tile.at(row + offset, column), from + offset * slot_stride(args), present);
        }
        commit_copies();
    }

    __device__ __forceinline__ void score(float (&scores)[KEYS / 8][4]) const {
#pragma unroll
        for (unsigned depth = 0; depth < SIZE; depth += 16) {
            unsigned a[4], b[4];
            queries.load_left(a, first_vector, depth);
#pragma unroll
            for (unsigned pair = 0; pair < KEYS / 16; pair++) {
                keys.load_right(b, 16 * pair, depth);
                mma_bf16(scores[2 * pair], a, b[0], b[1]);
                mma_bf16(scores[2 * pair + 1], a, b[2], b[3]);
            }
        }
    }

    // Masks and scales the scores, and turns them into weights.
    __device__ __forceinline__ void weigh(float (&scores)[KEYS / 8][4], const PageVisit& visit, unsigned first_slot) {
        const unsigned first_position = visit.block * PAGE_TOKENS + first_slot + lane % 4 * 2;
#pragma unroll
        for (unsigned half = 0; half < 2; half++) {
            const Span seen{span[half].first, query[half].takes_part_in(visit) ? span[half].length : 0};
#pragma unroll
            for (unsigned i = 0; i < KEYS / 4; i++) {
                float& score = scores[i / 2][2 * half + i % 2];
                score =
                    seen.contains(first_position + i / 2 * 8 + i % 2) ? score * args.scale : minus_infinity();
            }
            online_softmax(scores, half, max_score[half], total[half], sums);
        }
    }

    // Two neighbouring results have the layout of one left operand.
    __device__ __forceinline__ void accumulate(const float (&weights)[KEYS / 8][4]) {
#pragma unroll
        for (unsigned step = 0; step < KEYS / 16; step++) {
            const float (&near)[4] = weights[2 * step], (&far)[4] = weights[2 * step + 1];
            const unsigned a[4] = {pack_bf16(near[0], near[1]), pack_bf16(near[2], near[3]),
                                   pack_bf16(far[0], far[1]), pack_bf16(far[2], far[3])};
#pragma unroll
            for (unsigned pair = 0; pair < COLUMNS / 16; pair++) {
                unsigned b[4];
                values.load_right_by_depth(b, first_column + 16 * pair, 16 * step);
                mma_bf16(sums[2 * pair], a, b[0], b[1]);
                mma_bf16(sums[2 * pair + 1], a, b[2], b[3]);
            }
        }
    }

    __device__ __forceinline__ void store() const {
#pragma unroll
        for (unsigned half = 0; half < 2; half++) {
            const float whole = row_sum(total[half]);
            const float inverse = 1 / (whole + sink_weight(args.sinks, query[half].head, max_score[half]));
            const bool is_whole = item.partial == NONE;
            if (query[half].row >= item.rows) continue;
#pragma unroll
            for (unsigned i = 0; i < COLUMNS / 8; i++) {
                const unsigned column = first_column + 8 * i + lane % 4 * 2;
                const float low = sums[i][2 * half], high = sums[i][2 * half + 1];
                if (column >= args.size) continue;
                if (is_whole) {
                    *reinterpret_cast<unsigned*>(query[half].out(args, item) + column) =
                        pack_bf16(low * inverse, high * inverse);
                } else {
                    *reinterpret_cast<float2*>(query[half].partial(args, item) + column) =
                        make_float2(low, high);
                }
            }
            if (!is_whole && first_column == 0 && lane % 4 == 0) {
                *reinterpret_cast<float2*>(query[half].partial(args, item) + args.size) =
                    make_float2(max_score[half], whole);
            }
        }
    }

    __device__ __forceinline__ void run() {
        constexpr unsigned PAGE_STEPS = PAGE_TOKENS / KEYS;
        const PageVisit* visits = args.visits + item.first_visit;
        const unsigned steps = item.visits * PAGE_STEPS;
        PageVisit next = visits[0];
        fetch(keys, stored_key(args, next.page, 0));
        stage_queries();
        for (unsigned step = 0; step < steps; step++) {
            const PageVisit visit = next;
            const unsigned first_slot = step % PAGE_STEPS * KEYS;
            const bool has_work =
                visit.first_row * args.group < first_vector + 16 && visit.end_row * args.group > first_vector;
            next = visits[min(step + 1, steps - 1) / PAGE_STEPS];
            float scores[KEYS / 8][4] = {};

            wait_copies<0>();
            __syncthreads();  // The keys are here, and no warp still reads the last values.
            fetch(values, stored_key(args, visit.page, first_slot) + slot_stride(args) / 2);
            if (has_work) score(scores);

            wait_copies<0>();
            __syncthreads();  // The values are here, and no warp still reads the keys.
            if (step + 1 < steps) fetch(keys, stored_key(args, next.page, (step + 1) % PAGE_STEPS * KEYS));
            if (has_work) {
                weigh(scores, visit, first_slot);
                accumulate(scores);
            }
        }
        store();
    }
};

// Each kernel fits the 99 KiB of shared memory that the smallest supported devices give a block.
KERNEL(paged_attention_tensor_32, ATTENTION_THREADS, 4, AttentionArgs) {
    TensorAttention<32, 64, 1>(args).run();
}
KERNEL(paged_attention_tensor_64, ATTENTION_THREADS, 3, AttentionArgs) {
    TensorAttention<64, 64, 1>(args).run();
}
KERNEL(paged_attention_tensor_128, ATTENTION_THREADS, 3, AttentionArgs) {
    TensorAttention<128, 64, 1>(args).run();
}
KERNEL(paged_attention_tensor_256, ATTENTION_THREADS, 2, AttentionArgs) {
    TensorAttention<256, 32, 1>(args).run();
}
KERNEL(paged_attention_tensor_512, ATTENTION_THREADS, 2, AttentionArgs) {
    TensorAttention<512, 32, 2>(args).run();
}
