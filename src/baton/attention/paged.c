// Decoding attention on a CPU, over a KV cache that it reads in place. paged.py calls this.

#include "../device/vectors.h"

#define KEYS 32  // whose scores exist at once

typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef struct {
    void *keys, *values;  // [slots, heads, size]
    Int bytes;            // of a number: 4 for float32, and 2 for bfloat16
    Int heads, group, size, window;
    double scale, softcap;
    const float *sinks;  // of each query head, or none
} Cache;
// A token's slot is path[position], and its context lies in the slots before.
typedef struct { const int32_t *path; Int position; } Token;

INLINE Vec vector_at(const char *row, Int d, Int bytes) {
    if (bytes == 4) return *(const Vec *)(row + 4 * d);
    return (Vec)(__builtin_convertvector(*(const Halves *)(row + 2 * d), Words) << 16);
}

INLINE float number_at(const char *row, Int d, Int bytes) {
    if (bytes == 4) return ((const float *)row)[d];
    union { uint32_t bits; float number; } wide = {(uint32_t)((const uint16_t *)row)[d] << 16};
    return wide.number;
}

// `size` and `bytes` are constants once inlined. A few keys at a time go through all heads, so
// that memory is read in the order in which it lies.
INLINE void attend_as(const Cache *cache, Token token, float *states, Int first, Int heads, Int size, Int bytes) {
    const Int group = cache->group, queries = heads * group, whole = size - size % LANES;
    const Int width = size * bytes, stride = cache->heads * width, end = token.position + 1;
    const float scale = cache->scale, cap = cache->softcap;
    const char *keys = (char *)cache->keys + first * width, *values = (char *)cache->values + first * width;
    float query[queries][size], (*mixed)[size] = (void *)states, most[queries], mass[queries];
    for (Int q = 0; q < queries; q++) {
        most[q] = cache->sinks ? cache->sinks[first * group + q] : -INFINITY, mass[q] = !!cache->sinks;
        for (Int d = 0; d < size; d++) query[q][d] = mixed[q][d] * scale, mixed[q][d] = 0;
    }
    for (Int start = end - MIN(end, cache->window); start < end; start += KEYS) {
        const Int count = MIN(end - start, KEYS);
        const int32_t *slots = token.path + start;
        float scores[queries][KEYS];
        for (Int j = 0; j < count; j++)
            for (Int h = 0; h < heads; h++) {
                const char *key = keys + slots[j] * stride + h * width;
                const char *later = keys + token.path[MIN(start + j + 4, end - 1)] * stride + h * width;
                UNROLLED for (Int b = 0; b < width; b += 64) {
                    __builtin_prefetch(later + b);
                    __builtin_prefetch(values + slots[j] * stride + h * width + b, 0, 2);
                }
                for (Int q = h * group; q < (h + 1) * group; q++) {
                    Vec sum = {0};
                    UNROLLED for (Int d = 0; d < whole; d += LANES) sum += *(Vec *)&query[q][d] * vector_at(key, d, bytes);
                    scores[q][j] = total(sum);
                    for (Int d = whole; d < size; d++) scores[q][j] += query[q][d] * number_at(key, d, bytes);
                }
            }
        for (Int q = 0, ahead = KEYS * q / queries; q < queries; q++) {
            // Memory would be idle while the values are mixed, so it fetches the next keys.
            for (; ahead < KEYS * (q + 1) / queries && start + KEYS + ahead < end; ahead++)
                for (Int b = 0; b < heads * width; b += 64) __builtin_prefetch(keys + slots[KEYS + ahead] * stride + b, 0, 2);
            float *score = scores[q], high = most[q];
            for (Int j = count; j < KEYS; j++) score[j] = 0;
            for (Int j = 0; cap && j < count; j += LANES)
                *(Vec *)&score[j] = cap - 2 * cap / (1.0f + exponential(*(Vec *)&score[j] * (2 / cap)));
            for (Int j = 0; j < count; j++) high = score[j] > high ? score[j] : high;
            for (Int j = count; j < KEYS; j++) score[j] = -INFINITY;
            Vec sum = {0}, parts[size / LANES + 1];
            for (Int j = 0; j < count; j += LANES) sum += *(Vec *)&score[j] = exponential(*(Vec *)&score[j] - high);
            const float shrink = high == most[q] ? 1 : expf(most[q] - high);
            most[q] = high, mass[q] = mass[q] * shrink + total(sum);
            UNROLLED for (Int d = 0; d < whole; d += LANES) parts[d / LANES] = *(Vec *)&mixed[q][d] * shrink;
            for (Int d = whole; d < size; d++) mixed[q][d] *= shrink;
            const char *own = values + q / group * width;
            for (Int j = 0; j < count; j++) {
                const char *value = own + slots[j] * stride;
                UNROLLED for (Int d = 0; d < whole; d += LANES) parts[d / LANES] += score[j] * vector_at(value, d, bytes);
                for (Int d = whole; d < size; d++) mixed[q][d] += score[j] * number_at(value, d, bytes);
            }
            UNROLLED for (Int d = 0; d < whole; d += LANES) *(Vec *)&mixed[q][d] = parts[d / LANES];
        }
    }
    for (Int q = 0; q < queries; q++)
        for (Int d = 0; d < size; d++) mixed[q][d] /= mass[q];
}

// One token's queries that go with so many key heads from `first` on. Outputs replace `states`.
static void attend(const Cache *cache, Token token, float *states, Int first, Int heads) {
    if (cache->bytes == 2) attend_as(cache, token, states, first, heads, cache->size, 2);
    else if (cache->size == 64) attend_as(cache, token, states, first, heads, 64, 4);
    else if (cache->size == 128) attend_as(cache, token, states, first, heads, 128, 4);
    else attend_as(cache, token, states, first, heads, cache->size, 4);
}

// Key heads for one thread: all of a token's, unless there are too few tokens to go round.
static Int heads_together(const Cache *cache, Int tokens, Int threads) {
    return tokens >= 2 * threads ? cache->heads : 1;
}

// `rows` has each token's row of the table and its position. Outputs replace `states`.
void decode(const Cache *cache, const int32_t *table, Int table_width, const Int (*rows)[2], Int count,
            float *states, Int threads) {
    const Int heads = heads_together(cache, count, threads), width = cache->group * cache->size;
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
    for (Int t = 0; t < count; t++)
        for (Int h = 0; h < cache->heads; h += heads) {
            const Token token = {table + rows[t][0] * table_width, rows[t][1]};
            attend(cache, token, states + (t * cache->heads + h) * width, h, heads);
        }
}
