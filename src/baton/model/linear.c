// Products of a few tokens with a weight, on a CPU in float32. linear.py calls this.
//
// Each lane of a vector is one token, and a *panel* is a vector for each feature. A product
// broadcasts one weight at a time, so it streams the learner's own weights with no packed copy, and
// a token's arithmetic does not depend on the others in its pass.

#include <stdlib.h>

#include "../device/vectors.h"

#define BLOCK 8  // rows of a weight that are multiplied together

typedef struct { const float *weight, *bias; Int outputs, inputs; } Linear;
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

// Both `x` and `y` have a row for each token.
void linear(const float *weight, const float *bias, Int outputs, Int inputs, const float *x, Int tokens, float *y,
            Int threads) {
    const Linear w = {weight, bias, outputs, inputs};
    const Int count = (tokens + LANES - 1) / LANES;
    Vec *panels = aligned_alloc(sizeof(Vec), count * inputs * sizeof(Vec));
#pragma omp parallel num_threads(threads)
    {
#pragma omp for collapse(2)
        for (Int p = 0; p < count; p++)
            for (Int k = 0; k < inputs; k++)
                UNROLLED for (int l = 0; l < LANES; l++) panels[p * inputs + k][l] = x[MIN(p * LANES + l, tokens - 1) * inputs + k];
        product(&w, panels, (Vec *)y, tokens, TO_ROWS);
    }
    free(panels);
}
