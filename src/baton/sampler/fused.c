// The layers of Llama and its kin for sampling on a CPU, in float32. fused.py calls this.
//
// Each lane of a vector is one token, and a *panel* is a vector for each feature. A product
// broadcasts one weight at a time, so it streams the learner's own weights with no packed copy, and
// a token's arithmetic does not depend on the others in its pass.

#include <math.h>
#include <stdint.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#define BLOCK 8  // rows of a weight that are multiplied together
#define KEYS 64  // keys whose scores exist at once
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32")
#define MIN(a, b) ((a) < (b) ? (a) : (b))

typedef int64_t Int;
typedef float Vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Bits __attribute__((vector_size(4 * LANES)));
typedef float Four __attribute__((vector_size(16)));

typedef struct { const float *weight, *bias; Int outputs, inputs; } Linear;
typedef struct { const float *weight; double epsilon; } Norm;
typedef struct {
    Linear query, key, value, out, gate, up, down;
    Norm first, second, query_norm, key_norm;  // the last two may have no weight
    float *keys, *values;                      // [slots, key heads, size]
    Int window;
    double scale;
} Layer;
// A token's slot is path[position], and its context lies in the slots before.
typedef struct { const Int *path; Int position; } Token;
typedef enum { SET, ADD, GATE, TO_ROWS } Store;

INLINE Vec choose(Bits is_first, Vec first, Vec second) {
    return (Vec)((is_first & (Bits)first) | (~is_first & (Bits)second));
}

// 2^n times a Taylor series of the rest, to float32's precision. NaN stays NaN.
INLINE Vec exponential(Vec x) {
    const Vec zero = {0};
    x = choose(x < -80.0f, zero - 80.0f, choose(x > 80.0f, zero + 80.0f, x));
    Bits n = __builtin_convertvector(x * 1.44269504f + 127.5f, Bits);
    Vec whole = __builtin_convertvector(n - 127, Vec), sum = zero + 1.0f;
    Vec rest = x - whole * 0.693359375f + whole * 2.12194440e-4f;  // ln 2, in two parts
    UNROLLED for (int term = 7; term > 0; term--) sum = 1.0f + sum * (rest * (1.0f / term));
    return sum * (Vec)(n << 23);
}

INLINE float total(Vec x) {
    union { Vec all; Four part[LANES / 4]; } parts = {x};
    Four sum = parts.part[0];
    UNROLLED for (int i = 1; i < LANES / 4; i++) sum += parts.part[i];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// So many rows from `first` on, times so many panels. Both counts are constants once inlined.
INLINE void multiply(const Linear *w, Int first, const Vec *x, Vec sums[][3], int rows, int panels) {
    const Int inputs = w->inputs;
    const float *row[BLOCK];
    Vec sum[BLOCK][3] = {0};
    UNROLLED for (int r = 0; r < rows; r++) row[r] = w->weight + MIN(first + r, w->outputs - 1) * inputs;
    for (Int k = 0; k < inputs; k++) {
        __builtin_prefetch(row[0] + BLOCK * inputs + k * rows, 0, 2);  // the next block
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int p = 0; p < panels; p++) sum[r][p] += row[r][k] * x[p * inputs + k];
    }
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int p = 0; p < panels; p++) sums[r][p] = sum[r][p];
}

// Each thread takes the same rows of any two weights of one shape. None waits for the others.
static void product(const Linear *w, const Vec *x, Vec *y, Int tokens, Store store) {
    const Int panels = (tokens + LANES - 1) / LANES, outputs = w->outputs;
    const int rows = LANES == 16 ? BLOCK : BLOCK / 2;  // that the registers hold for 3 panels
#pragma omp for schedule(static) nowait
    for (Int first = 0; first < outputs; first += BLOCK)
        for (Int start = 0, count; start < panels; start += count) {
            count = panels - start == 4 ? 2 : MIN(panels - start, 3);
            const Vec *own = x + start * w->inputs;
            Vec sums[BLOCK][3];
            if (count == 1) multiply(w, first, own, sums, BLOCK, 1);
            for (int r = 0; count > 1 && r < BLOCK; r += rows)
                if (count == 2) multiply(w, first + r, own, sums + r, rows, 2);
                else multiply(w, first + r, own, sums + r, rows, 3);
            for (Int p = start; p < start + count; p++)
                for (Int n = first; n < MIN(first + BLOCK, outputs); n++) {
                    Vec sum = sums[n - first][p - start] + (w->bias ? w->bias[n] : 0.0f);
                    Vec *to = y + p * outputs + n;
                    if (store == SET) *to = sum;
                    else if (store == ADD) *to += sum;
                    else if (store == GATE) *to = sum * *to / (1.0f + exponential(-*to));
                    else
                        for (Int t = p * LANES; t < MIN(p * LANES + LANES, tokens); t++)
                            ((float *)y)[t * outputs + n] = sum[t % LANES];
                }
        }
}

static void normalise(const Norm *norm, const Vec *x, Vec *y, Int size) {
    Vec factor = {0};
    for (Int k = 0; k < size; k++) factor += x[k] * x[k];
    for (int l = 0; l < LANES; l++) factor[l] = 1 / sqrt(factor[l] / (double)size + norm->epsilon);
    for (Int k = 0; k < size; k++) y[k] = x[k] * factor * norm->weight[k];
}

static void rotate(const Norm *norm, Vec *head, const Vec *cos, const Vec *sin, Int size) {
    if (norm->weight) normalise(norm, head, head, size);
    for (Int a = 0, b = size / 2; b < size; a++, b++) {
        Vec first = head[a], second = head[b];
        head[a] = first * cos[a] - second * sin[a];
        head[b] = second * cos[b] + first * sin[b];
    }
}

// One token's `group` heads that share the keys of `head`. Their outputs replace their queries.
INLINE void attend(const Layer *layer, Token token, Vec *panel, int lane, Int head, Int group, Int size) {
    const Int stride = layer->key.outputs, whole = size - size % LANES, end = token.position + 1;
    const float *keys = layer->keys + head * size, *values = layer->values + head * size;
    float query[group][size], mixed[group][size], scores[group][KEYS], most[group], mass[group];
    for (Int g = 0; g < group; g++) {
        most[g] = -INFINITY, mass[g] = 0;
        for (Int d = 0; d < size; d++) query[g][d] = panel[g * size + d][lane] * (float)layer->scale, mixed[g][d] = 0;
    }
    for (Int start = end - MIN(end, layer->window); start < end; start += KEYS) {
        const Int count = MIN(end - start, KEYS), *slots = token.path + start;
        for (Int j = 0; j < count; j++) {
            const float *key = keys + slots[j] * stride;
            for (Int d = 0; d < size; d += 16) {
                __builtin_prefetch(values + slots[j] * stride + d, 0, 2);
                __builtin_prefetch(keys + token.path[MIN(start + j + 16, end - 1)] * stride + d);
            }
            for (Int g = 0; g < group; g++) {
                Vec sum = {0};
                for (Int d = 0; d < whole; d += LANES) sum += *(Vec *)&query[g][d] * *(Vec *)&key[d];
                scores[g][j] = total(sum);
                for (Int d = whole; d < size; d++) scores[g][j] += query[g][d] * key[d];
            }
        }
        for (Int g = 0; g < group; g++) {
            float *score = scores[g], high = most[g];
            for (Int j = 0; j < count; j++) high = score[j] > high ? score[j] : high;
            for (Int j = count; j < KEYS; j++) score[j] = -INFINITY;
            Vec sum = {0}, parts[size / LANES + 1];
            for (Int j = 0; j < count; j += LANES) sum += *(Vec *)&score[j] = exponential(*(Vec *)&score[j] - high);
            const float shrink = expf(most[g] - high);
            most[g] = high, mass[g] = mass[g] * shrink + total(sum);
            UNROLLED for (Int d = 0; d < whole; d += LANES) parts[d / LANES] = *(Vec *)&mixed[g][d] * shrink;
            for (Int d = whole; d < size; d++) mixed[g][d] *= shrink;
            for (Int j = 0; j < count; j++) {
                const float *value = values + slots[j] * stride;
                UNROLLED for (Int d = 0; d < whole; d += LANES) parts[d / LANES] += score[j] * *(Vec *)&value[d];
                for (Int d = whole; d < size; d++) mixed[g][d] += score[j] * value[d];
            }
            UNROLLED for (Int d = 0; d < whole; d += LANES) *(Vec *)&mixed[g][d] = parts[d / LANES];
        }
    }
    for (Int g = 0; g < group; g++)
        for (Int d = 0; d < size; d++) ((float *)&panel[g * size + d])[lane] = mixed[g][d] / mass[g];
}

static void attention(const Layer *layer, const Token *tokens, Int count, Int size, const Vec *cos,
                      const Vec *sin, Vec *query, Vec *key, const Vec *value) {
    const Int panels = (count + LANES - 1) / LANES, queries = layer->query.outputs;
    const Int keys = layer->key.outputs, heads = keys / size, group = queries / keys;
#pragma omp for collapse(2)
    for (Int p = 0; p < panels; p++)
        for (Int h = 0; h < heads; h++) {
            for (Int g = h * group; g < (h + 1) * group; g++)
                rotate(&layer->query_norm, query + p * queries + g * size, cos + p * size, sin + p * size, size);
            rotate(&layer->key_norm, key + p * keys + h * size, cos + p * size, sin + p * size, size);
            for (Int t = p * LANES; t < MIN(p * LANES + LANES, count); t++)
                for (Int d = h * size, at = tokens[t].path[tokens[t].position] * keys; d < (h + 1) * size; d++) {
                    layer->keys[at + d] = key[p * keys + d][t % LANES];
                    layer->values[at + d] = value[p * keys + d][t % LANES];
                }
        }
    // Siblings are neighbours, and find their prompt's keys in the processor's cache.
#pragma omp for collapse(2) schedule(guided)
    for (Int h = 0; h < heads; h++)
        for (Int t = 0; t < count; t++) {
            Vec *own = query + t / LANES * queries + h * group * size;
            if (size == 64) attend(layer, tokens[t], own, t % LANES, h, group, 64);
            else if (size == 128) attend(layer, tokens[t], own, t % LANES, h, group, 128);
            else attend(layer, tokens[t], own, t % LANES, h, group, size);
        }
}

Int lanes(void) { return LANES; }

// Updates the panels of `hidden`. `spare` has room for those of a layer's inputs and outputs.
void run_layers(const Layer *layers, Int depth, const Token *tokens, Int count, Int size, Vec *hidden,
                const Vec *cos, const Vec *sin, Vec *spare, Int threads) {
    const Int panels = (count + LANES - 1) / LANES, width = layers->query.inputs;
#pragma omp parallel num_threads(threads)
    for (const Layer *layer = layers; layer < layers + depth; layer++) {
        Vec *normed = spare, *query = normed + panels * width, *inner = query;
        Vec *key = query + panels * layer->query.outputs, *value = key + panels * layer->key.outputs;
#pragma omp for
        for (Int p = 0; p < panels; p++) normalise(&layer->first, hidden + p * width, normed + p * width, width);
        product(&layer->query, normed, query, count, SET);
        product(&layer->key, normed, key, count, SET);
        product(&layer->value, normed, value, count, SET);
#pragma omp barrier
        attention(layer, tokens, count, size, cos, sin, query, key, value);
        product(&layer->out, query, hidden, count, ADD);
#pragma omp barrier
#pragma omp for
        for (Int p = 0; p < panels; p++) normalise(&layer->second, hidden + p * width, normed + p * width, width);
        product(&layer->gate, normed, inner, count, SET);
        product(&layer->up, normed, inner, count, GATE);
#pragma omp barrier
        product(&layer->down, inner, hidden, count, ADD);
#pragma omp barrier
    }
}

// From panels to a row for each token.
void run_head(const Linear *head, const Vec *hidden, Int count, float *logits, Int threads) {
#pragma omp parallel num_threads(threads)
    product(head, hidden, (Vec *)logits, count, TO_ROWS);
}
