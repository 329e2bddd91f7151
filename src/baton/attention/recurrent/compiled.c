// Convolutions and linear recurrences on a CPU, token by token in float32. compiled.py calls this.
// interface.py has the formulas.

#include <stdlib.h>

#include "../../device/vectors.h"

#define DISCARDED 1
#define CHANNELS 256  // of a convolution, for one thread
#define WIDE 4        // vectors in a row of a tile: some columns of a state, which need no others
#define SPAN 16       // tokens between the states that backward keeps
#define PARTS UNROLLED for (int p = 0; p < WIDE; p++)

// A state that decays without input would pass through subnormal numbers, which are slow.
#ifdef __SSE__
#define FLUSHING(...) { const unsigned mode = __builtin_ia32_stmxcsr(); __builtin_ia32_ldmxcsr(mode | 0x8040); __VA_ARGS__; __builtin_ia32_ldmxcsr(mode); }
#else
#define FLUSHING(...) __VA_ARGS__;
#endif

typedef struct { Int start, end, source, target; } Segment;
typedef struct { float *data; Int stride; } Rows;  // one for each token
typedef struct { Rows inputs; float *weight, *bias, *pool; Int channels, taps, has_silu; } Convolution;

// The input at token `t` of a segment, or before it.
INLINE float *input_at(const Convolution *c, const Segment *s, Int t) {
    if (t >= s->start) return c->inputs.data + t * c->inputs.stride;
    return c->pool + ((s->source + 1) * (c->taps - 1) + t - s->start) * c->channels;
}

// With `d`, which has the gradients of `c` as zeros but for the pool's, `outputs` has theirs.
void convolve(const Convolution *c, const Convolution *d, const Segment *segments, Int count, float *outputs,
              Int threads) {
    const Int taps = c->taps, channels = c->channels;
#pragma omp parallel for num_threads(threads) if (channels > CHANNELS)
    for (Int first = 0; first < channels; first += CHANNELS) {
        const Int width = MIN(channels - first, CHANNELS);
        float weight[taps][CHANNELS], d_weight[taps][CHANNELS], *x[taps], *d_x[taps];
        for (Int n = 0; n < width; n++)
            for (Int j = 0; j < taps; j++) weight[j][n] = c->weight[(first + n) * taps + j], d_weight[j][n] = 0;
        for (Int number = 0; number < count; number++) {
            const Segment *s = segments + (d ? count - 1 - number : number);
            const Int kept = s->target == DISCARDED ? 0 : taps - 1, last = s->end - kept;
            for (Int j = 0; d && j < kept; j++) {
                float *to = input_at(d, s, last + j) + first, *from = d->pool + (s->target * kept + j) * channels + first;
                VECTORS(width, { STORE(to, LOAD(to) + LOAD(from)); })
            }
            for (Int t = s->start; t < s->end; t++) {
                float *y = outputs + t * channels + first;
                for (Int j = 0; j < taps; j++) x[j] = input_at(c, s, t + 1 - taps + j) + first;
                for (Int j = 0; d && j < taps; j++) d_x[j] = input_at(d, s, t + 1 - taps + j) + first;
                VECTORS(width, {
                    Vec sum = c->bias ? LOAD(c->bias + first) : (Vec){0};
                    for (Int j = 0; j < taps; j++) sum += LOAD(weight[j]) * LOAD(x[j]);
                    const Vec open = c->has_silu ? 1.0f / (1.0f + exponential(-sum)) : (Vec){0} + 1.0f;
                    if (!d) STORE(y, sum * open);
                    else {
                        const Vec grad = LOAD(y) * open * (1.0f + sum * (1.0f - open));
                        if (d->bias) STORE(d->bias + first, LOAD(d->bias + first) + grad);
                        for (Int j = 0; j < taps; j++) {
                            STORE(d_weight[j], LOAD(d_weight[j]) + grad * LOAD(x[j]));
                            STORE(d_x[j], LOAD(d_x[j]) + grad * LOAD(weight[j]));
                        }
                    }
                })
            }
            for (Int j = 0; !d && j < kept; j++)
                memmove(c->pool + (s->target * kept + j) * channels + first, input_at(c, s, last + j) + first, 4 * width);
        }
        for (Int n = 0; d && n < width; n++)
            for (Int j = 0; j < taps; j++) d->weight[(first + n) * taps + j] = d_weight[j][n];
    }
}

typedef struct { Rows query, key, value, decay, beta; float *pool; Int heads, group, keys, values; } Scan;
typedef struct { Vec part[WIDE]; } __attribute__((aligned(64))) Row;
typedef struct { const Scan *scan; Int head, first, width; } Tile;
typedef struct { const float *query, *key; float query_factor, key_factor, kept, beta; Row error; } Token;

INLINE Row row_at(const float *from, Int width) {
    Row row = {0};
    if (width == WIDE * LANES) PARTS row.part[p] = *(const Vec *)(from + p * LANES);
    else memcpy(&row, from, 4 * width);
    return row;
}

INLINE void put_row(float *to, Row row, Int width) {
    if (width == WIDE * LANES) PARTS *(Vec *)(to + p * LANES) = row.part[p];
    else memcpy(to, &row, 4 * width);
}

INLINE float *of_head(Rows rows, Int t, Int head, Int size) { return rows.data + t * rows.stride + head * size; }

INLINE float *state_at(const Scan *scan, Tile tile, Int slot, Int i) {
    return scan->pool + ((slot * scan->heads + tile.head) * scan->keys + i) * scan->values + tile.first;
}

INLINE float dot(const float *x, const float *y, Int size) {
    Vec sum = {0};
    VECTORS(size, { sum += LOAD(x) * LOAD(y); })
    return total(sum);
}

// One token, from the state `before` to the one `after`, which may be the same. Returns its output.
INLINE Row advance(Tile tile, Int t, const Row *before, Row *after, Token *token) {
    const Scan *s = tile.scan;
    const Int keys = s->keys;
    const float *query = of_head(s->query, t, tile.head / s->group, keys), *key = of_head(s->key, t, tile.head / s->group, keys);
    const float kept = expf(*of_head(s->decay, t, tile.head, 1));
    Row error = row_at(of_head(s->value, t, tile.head, s->values) + tile.first, tile.width), known = {0}, change, output = {0};
    float query_factor = 1, key_factor = 1, beta = 1;
    if (s->beta.data) {
        query_factor = 1 / sqrtf((dot(query, query, keys) + 1e-6f) * keys);
        key_factor = 1 / sqrtf(dot(key, key, keys) + 1e-6f), beta = *of_head(s->beta, t, tile.head, 1);
        for (Int i = 0; i < keys; i++) PARTS known.part[p] += key[i] * before[i].part[p];
        PARTS error.part[p] -= kept * key_factor * known.part[p];
    }
    PARTS change.part[p] = beta * key_factor * error.part[p];
    for (Int i = 0; i < keys; i++) {
        const float q = query[i], k = key[i];
        PARTS {
            const Vec state = kept * before[i].part[p] + k * change.part[p];
            after[i].part[p] = state, output.part[p] += q * state;
        }
    }
    PARTS output.part[p] *= query_factor;
    *token = (Token){query, key, query_factor, key_factor, kept, beta, error};
    return output;
}

static void read_state(const Scan *scan, Tile tile, Int slot, Row *state) {
    for (Int i = 0; i < scan->keys; i++) state[i] = row_at(state_at(scan, tile, slot, i), tile.width);
}

static void write_state(const Scan *scan, Tile tile, Int slot, const Row *state) {
    for (Int i = 0; i < scan->keys; i++) put_row(state_at(scan, tile, slot, i), state[i], tile.width);
}

static void scan_head(const Scan *scan, Int head, const Segment *s, float *outputs) {
    Row state[scan->keys];
    Token token;
    for (Int first = 0; first < scan->values; first += WIDE * LANES) {
        const Tile tile = {scan, head, first, MIN(scan->values - first, WIDE * LANES)};
        read_state(scan, tile, s->source, state);
        for (Int t = s->start; t < s->end; t++)
            put_row(outputs + (t * scan->heads + head) * scan->values + first, advance(tile, t, state, state, &token), tile.width);
        if (s->target != DISCARDED) write_state(scan, tile, s->target, state);
    }
}

// A thread takes `together` segments in order: all of them, unless none follows another.
void scan(const Scan *scan, const Segment *segments, Int count, Int together, float *outputs, Int threads) {
#pragma omp parallel for collapse(2) num_threads(threads)
    for (Int first = 0; first < count; first += together)
        for (Int head = 0; head < scan->heads; head++)
            FLUSHING(for (Int n = first; n < first + together; n++) scan_head(scan, head, segments + n, outputs))
}

// Adds the gradient of `x`, given that of `factor * x`, whose length is fixed at sqrt(1 / `inverse_square`).
INLINE void add_gradient(float *to, const float *grad, const float *x, float factor, float inverse_square, Int size) {
    const float along = dot(grad, x, size) * factor * factor * inverse_square;
    VECTORS(size, { STORE(to, LOAD(to) + factor * (LOAD(grad) - along * LOAD(x))); })
}

// Turns `d_state` from the gradient of the state after token `t` into that of the one `before`.
INLINE void retreat(Tile tile, const Scan *d, Int t, const Token *token, const Row *before, Row *d_state, Row grad) {
    const Int keys = d->keys, is_delta = tile.scan->beta.data != 0;
    const float kept = token->kept;
    float d_query[keys], d_key[keys];
    Row d_change = {0}, change, d_known, d_kept = {0};
    Vec d_beta = {0}, read = {0};
    for (Int i = 0; i < keys; i++) {
        const float q = token->query[i] * token->query_factor, k = token->key[i] * token->key_factor;
        PARTS d_change.part[p] += k * (d_state[i].part[p] += q * grad.part[p]);
    }
    PARTS {
        change.part[p] = token->beta * token->error.part[p], read += change.part[p] * grad.part[p];
        d_beta += d_change.part[p] * token->error.part[p], d_change.part[p] *= token->beta;
        d_known.part[p] = d_change.part[p] * (float)-is_delta;
    }
    for (Int i = 0; i < keys; i++) {
        const float k = token->key[i] * token->key_factor;
        Vec for_query = k * read, for_key = {0};
        PARTS {
            const Vec decayed = kept * before[i].part[p], d_decayed = d_state[i].part[p] + k * d_known.part[p];
            for_query += decayed * grad.part[p];
            for_key += d_state[i].part[p] * change.part[p] + decayed * d_known.part[p];
            d_kept.part[p] += d_decayed * decayed, d_state[i].part[p] = kept * d_decayed;
        }
        d_query[i] = total(for_query), d_key[i] = total(for_key);
    }
    add_gradient(of_head(d->query, t, tile.head, keys), d_query, token->query, token->query_factor, is_delta * keys, keys);
    add_gradient(of_head(d->key, t, tile.head, keys), d_key, token->key, token->key_factor, is_delta, keys);
    put_row(of_head(d->value, t, tile.head, d->values) + tile.first, d_change, tile.width);
    PARTS *of_head(d->decay, t, tile.head, 1) += total(d_kept.part[p]);
    if (is_delta) *of_head(d->beta, t, tile.head, 1) += total(d_beta);
}

// `states` has room for one for each span, and for one for each token of a span.
static void tile_gradient(Tile tile, const Scan *d, const Segment *s, const float *grads, Row *states) {
    const Int keys = d->keys, spans = (s->end - s->start + SPAN - 1) / SPAN;
    Row d_state[keys], *within = states + spans * keys;
    Token tokens[SPAN];
    read_state(tile.scan, tile, s->source, states);
    for (Int n = 0; n < (spans - 1) * SPAN; n++) {
        Row *next = states + (n / SPAN + 1) * keys;
        advance(tile, s->start + n, n % SPAN ? next : next - keys, next, tokens);
    }
    if (s->target == DISCARDED) memset(d_state, 0, sizeof d_state);
    else read_state(d, tile, s->target, d_state);
    for (Int span = spans; span--;) {
        const Int start = s->start + span * SPAN, count = MIN(s->end - start, SPAN);
        memcpy(within, states + span * keys, sizeof d_state);
        for (Int n = 0; n < count; n++) advance(tile, start + n, within + n * keys, within + (n + 1) * keys, tokens + n);
        for (Int n = count; n--;) {
            const Row grad = row_at(grads + ((start + n) * d->heads + tile.head) * d->values + tile.first, tile.width);
            retreat(tile, d, start + n, tokens + n, within + n * keys, d_state, grad);
        }
    }
    read_state(d, tile, s->source, within);
    for (Int i = 0; i < keys; i++) PARTS within[i].part[p] += d_state[i].part[p];
    write_state(d, tile, s->source, within);
}

// `d` has the gradients as zeros but for the pool's, with a query's and a key's for every head.
void scan_gradient(const Scan *scan, const Scan *d, const Segment *segments, Int count, const float *grads,
                   Int threads) {
    Int longest = 0;
    for (Int n = 0; n < count; n++)
        if (segments[n].end - segments[n].start > longest) longest = segments[n].end - segments[n].start;
#pragma omp parallel num_threads(threads)
    {
        Row *states = aligned_alloc(64, (longest / SPAN + SPAN + 2) * scan->keys * sizeof(Row));
#pragma omp for
        for (Int head = 0; head < scan->heads; head++)
            for (Int first = 0; first < scan->values; first += WIDE * LANES) {
                const Tile tile = {scan, head, first, MIN(scan->values - first, WIDE * LANES)};
                FLUSHING(for (Int n = count; n--;) tile_gradient(tile, d, segments + n, grads, states))
            }
        free(states);
    }
}
