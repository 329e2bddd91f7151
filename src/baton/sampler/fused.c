// The layers of Llama and its kin for sampling on a CPU, in float32. cpu.py calls this.
//
// Each lane of a vector is one token, and a *panel* is a vector for each feature. A product
// broadcasts one weight at a time, so it streams the learner's own weights with no packed copy, and
// a token's arithmetic does not depend on the others in its pass.

#include "../attention/paged.c"

#define BLOCK 8  // rows of a weight that are multiplied together

typedef struct { const float *weight, *bias; Int outputs, inputs; } Linear;
typedef struct { const float *weight; double epsilon; } Norm;
typedef struct {
    Linear query, key, value, out, gate, up, down;
    Norm first, second, query_norm, key_norm;  // the last two may have no weight
    Cache cache;
} Layer;
typedef enum { SET, ADD, GATE, TO_ROWS } Store;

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

static void attention(const Layer *layer, const Token *tokens, Int count, Int size, const Vec *cos,
                      const Vec *sin, Vec *query, Vec *key, const Vec *value, Int threads) {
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
                    ((float *)layer->cache.keys)[at + d] = key[p * keys + d][t % LANES];
                    ((float *)layer->cache.values)[at + d] = value[p * keys + d][t % LANES];
                }
        }
    // Siblings are neighbours, and find their prompt's keys in the processor's cache.
    const Int together = heads_together(&layer->cache, count, threads), width = together * group * size;
#pragma omp for collapse(2) schedule(dynamic)
    for (Int t = 0; t < count; t++)
        for (Int h = 0; h < heads; h += together) {
            float states[width], *own = (float *)(query + t / LANES * queries + h * group * size) + t % LANES;
            for (Int d = 0; d < width; d++) states[d] = own[d * LANES];
            attend(&layer->cache, tokens[t], states, h, together);
            for (Int d = 0; d < width; d++) own[d * LANES] = states[d];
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
        attention(layer, tokens, count, size, cos, sin, query, key, value, threads);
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
