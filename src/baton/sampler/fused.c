// The layers of Llama and its kin for sampling on a CPU, in float32. cpu.py calls this.
// Its states lie in the panels of linear.c.

#include "../attention/paged.c"
#include "../model/linear.c"

typedef struct { const float *weight; double epsilon; } Norm;
typedef struct {
    Linear query, key, value, out, gate, up, down;
    Norm first, second, query_norm, key_norm;  // the last two may have no weight
    Cache cache;
} Layer;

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
