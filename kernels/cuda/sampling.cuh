// Draws one token a block, as src/sampling.rs defines a draw, without sorting the vocabulary.
// Weights are integers, so that sums do not depend on their order.
#pragma once

#include "common.cuh"

constexpr unsigned SAMPLE_THREADS = 512;
constexpr unsigned SAMPLE_WARPS = SAMPLE_THREADS / WARP;
// A search takes one digit of the key at a time, and a warp sums each of the digit's values.
constexpr unsigned DIGIT_BITS = 4;
static_assert(SAMPLE_WARPS == 1 << DIGIT_BITS, "one warp a digit value");
// The likeliest token's weight, 2^40: a vocabulary of 2^23 cannot overflow the total.
constexpr float PEAK_WEIGHT = 1099511627776.0f;
constexpr float LOG2_E = 1.44269504f;
constexpr unsigned NOT_FINITE = NONE, NONE_ALLOWED = NONE - 1;

struct Draw {
    double uniform;
    // Where its mask starts among the masks, or NONE.
    unsigned mask;
    // Zero for none.
    unsigned top_k;
    float top_p;
    // log2(e) over the temperature; zero takes the likeliest token.
    float scale;
};

struct SampleArgs {
    const float* logits;
    // These two are in the host's memory, and are read once.
    const Draw* draws;
    const unsigned* host_masks;
    unsigned* masks;
    // For each row, its token and the bits of that token's log-probability.
    unsigned* drawn;
    unsigned vocabulary;
    // Enough for any token's id, and a whole number of digits.
    unsigned id_bits;
};

struct Sampler {
    const float* logits;
    const unsigned* mask;
    unsigned vocabulary, id_bits;
    u64* by_warp;
    float scale, peak;
    // Tokens with a lower key are left out.
    u64 least_key;

    // Gives `visit` every STRIDE-th token, with its logit under the mask and without. Several are loaded
    // before any is used, so that they are in flight together.
    template <unsigned STRIDE, class Visit>
    __device__ __forceinline__ void for_tokens(unsigned first, unsigned end, Visit visit) const {
        constexpr unsigned TOGETHER = 8;
        for (; first < end; first += TOGETHER * STRIDE) {
            float values[TOGETHER];
            unsigned words[TOGETHER];
#pragma unroll
            for (unsigned i = 0; i < TOGETHER; i++) {
                const unsigned token = min(first + i * STRIDE, end - 1);
                values[i] = logits[token];
                words[i] = mask ? mask[token / 32] : ~0u;
            }
#pragma unroll
            for (unsigned i = 0; i < TOGETHER; i++) {
                const unsigned token = first + i * STRIDE;
                if (token < end)
                    visit(token, words[i] >> token % 32 & 1 ? values[i] : minus_infinity(), values[i]);
            }
        }
    }

    // Rises with the rank: by logit, and then by lower id.
    __device__ __forceinline__ u64 key(unsigned token, float logit) const {
        return u64(ordered_bits(logit)) << id_bits | (vocabulary - 1 - token);
    }

    __device__ __forceinline__ u64 weight(unsigned token, float logit) const {
        return key(token, logit) < least_key ? 0 : u64(exp2f((logit - peak) * scale) * PEAK_WEIGHT);
    }

    // The likeliest token, or the reason that there is none.
    __device__ __forceinline__ unsigned find_peak() {
        u64 best = 0;
        bool is_broken = false;
        for_tokens<SAMPLE_THREADS>(threadIdx.x, vocabulary, [&](unsigned token, float logit, float unmasked) {
            is_broken |= !isfinite(unmasked);
            best = max(best, key(token, logit));
        });
        if (__syncthreads_or(is_broken)) return NOT_FINITE;
        share_by_warp(by_warp, warp_max(best));
        for (unsigned warp = 0; warp < SAMPLE_WARPS; warp++) best = max(best, by_warp[warp]);
        const unsigned token = vocabulary - 1 - unsigned(best & ((1ull << id_bits) - 1));
        peak = logits[token];
        return best >> id_bits == ordered_bits(minus_infinity()) ? NONE_ALLOWED : token;
    }

    // Leaves in by_warp the weight of each `part` tokens from `first` to `end`, and returns their total.
    __device__ __forceinline__ u64 weigh_parts(unsigned first, unsigned end, unsigned part) const {
        const unsigned own_first = first + threadIdx.x / WARP * part, own_end = min(own_first + part, end);
        u64 sum = 0;
        for_tokens<WARP>(own_first + threadIdx.x % WARP, own_end,
                         [&](unsigned token, float logit, float) { sum += weight(token, logit); });
        share_by_warp(by_warp, warp_sum(sum));
        sum = 0;
        for (unsigned warp = 0; warp < SAMPLE_WARPS; warp++) sum += by_warp[warp];
        return sum;
    }

    __device__ __forceinline__ static unsigned part_of(unsigned tokens) {
        return (tokens + SAMPLE_WARPS - 1) / SAMPLE_WARPS;
    }

    __device__ __forceinline__ static u64 share_of(u64 total, double share) {
        return min(u64(double(total) * share), total - 1);
    }

    // The key of the token at which a running sum, from the likeliest down, passes `target`.
    template <bool BY_WEIGHT> __device__ __forceinline__ u64 key_past(u64 target) const {
        u64* bins = reinterpret_cast<u64*>(dynamic_shared());
        u64 prefix = 0;
        for (int shift = 32 + id_bits - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
            for (unsigned digit = 0; digit < SAMPLE_WARPS; digit++)
                bins[digit * SAMPLE_THREADS + threadIdx.x] = 0;
            for_tokens<SAMPLE_THREADS>(threadIdx.x, vocabulary, [&](unsigned token, float logit, float) {
                const u64 digits = key(token, logit) >> shift;
                if (digits >> DIGIT_BITS != prefix) return;
                bins[digits % SAMPLE_WARPS * SAMPLE_THREADS + threadIdx.x] +=
                    BY_WEIGHT ? weight(token, logit) : 1;
            });
            __syncthreads();
            u64 sum = 0;
            for (unsigned thread = threadIdx.x % WARP; thread < SAMPLE_THREADS; thread += WARP) {
                sum += bins[threadIdx.x / WARP * SAMPLE_THREADS + thread];
            }
            share_by_warp(by_warp, warp_sum(sum));
            unsigned digit = SAMPLE_WARPS - 1;
            while (digit > 0 && target >= by_warp[digit]) target -= by_warp[digit--];
            prefix = prefix << DIGIT_BITS | digit;
        }
        return prefix;
    }

    // Narrows the range of ids to the part that holds the point, until one token is left.
    __device__ __forceinline__ unsigned point_at(double uniform) const {
        unsigned first = 0, end = vocabulary;
        u64 target = 0;
        while (end - first > 1) {
            const unsigned part = part_of(end - first);
            const u64 total = weigh_parts(first, end, part);
            if (end - first == vocabulary) target = share_of(total, uniform);
            unsigned warp = 0;
            while (warp + 1 < SAMPLE_WARPS && target >= by_warp[warp]) target -= by_warp[warp++];
            first += warp * part;
            end = min(first + part, end);
        }
        return first;
    }
};

// Top-k and top-p need dynamic shared memory: a bin for each digit value and thread.
KERNEL(sample_tokens, SAMPLE_THREADS, 1, SampleArgs) {
    __shared__ u64 by_warp[SAMPLE_WARPS];
    const Draw draw = args.draws[blockIdx.x];
    const unsigned vocabulary = args.vocabulary;
    unsigned* mask = draw.mask == NONE ? nullptr : args.masks + draw.mask;
    for (unsigned word = threadIdx.x; mask && word < (vocabulary + 31) / 32; word += SAMPLE_THREADS) {
        mask[word] = args.host_masks[draw.mask + word];
    }
    __syncthreads();

    const float* logits = args.logits + u64(blockIdx.x) * vocabulary;
    Sampler sampler{logits, mask, vocabulary, args.id_bits, by_warp, draw.scale, 0, 0};
    unsigned token = sampler.find_peak();
    if (token < vocabulary && draw.scale > 0) {
        if (draw.top_k > 0 && draw.top_k < vocabulary)
            sampler.least_key = sampler.key_past<false>(draw.top_k - 1);
        if (draw.top_p < 1) {
            const u64 total = sampler.weigh_parts(0, vocabulary, Sampler::part_of(vocabulary));
            sampler.least_key = sampler.key_past<true>(Sampler::share_of(total, draw.top_p));
        }
        token = sampler.point_at(draw.uniform);
    }
    float log_probability = 0;
    if (token < vocabulary) {
        Sampler all{logits, nullptr, vocabulary, args.id_bits, by_warp, LOG2_E, sampler.peak, 0};
        if (mask) all.find_peak();
        const u64 total = all.weigh_parts(0, vocabulary, Sampler::part_of(vocabulary));
        log_probability = logits[token] - all.peak - logf(float(total) / PEAK_WEIGHT);
    }
    if (threadIdx.x == 0) {
        args.drawn[2 * blockIdx.x] = token;
        args.drawn[2 * blockIdx.x + 1] = __float_as_uint(log_probability);
    }
}
