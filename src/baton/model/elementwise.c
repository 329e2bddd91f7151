// Element-wise layers for training on a CPU, each in one pass over float32. elementwise.py calls this.

#include <omp.h>

#include "../device/vectors.h"

INLINE float inverse_rms(const float *x, Int width, double epsilon) {
    Vec squares = {0};
    VECTORS(width, { squares += LOAD(x) * LOAD(x); })
    return 1 / sqrt(total(squares) / (double)width + epsilon);
}

void norm(const float *input, const float *weight, const double *epsilon, Int rows, Int width, float *output,
          Int threads) {
#pragma omp parallel for num_threads(threads)
    for (Int row = 0; row < rows; row++) {
        const float *x = input + row * width, factor = inverse_rms(x, width, *epsilon);
        VECTORS(width, { STORE(output + row * width, LOAD(x) * factor * LOAD(weight)); })
    }
}

// `d_weights` has a row of zeros for each thread.
void norm_gradient(const float *input, const float *weight, const double *epsilon, Int rows, Int width,
                   const float *grad, float *d_input, float *d_weights, Int threads) {
#pragma omp parallel for schedule(static) num_threads(threads)
    for (Int row = 0; row < rows; row++) {
        const float *x = input + row * width, *g = grad + row * width, factor = inverse_rms(x, width, *epsilon);
        float *d_weight = d_weights + omp_get_thread_num() * width;
        Vec along = {0};
        VECTORS(width, {
            const Vec term = LOAD(g) * (LOAD(x) * factor);
            along += term * LOAD(weight);
            STORE(d_weight, LOAD(d_weight) + term);
        })
        const float mean = total(along) / width * factor;
        VECTORS(width, { STORE(d_input + row * width, (LOAD(g) * LOAD(weight) - LOAD(x) * mean) * factor); })
    }
}

void swiglu(const float *gates, const float *ups, Int rows, Int width, float *output, Int threads) {
#pragma omp parallel for num_threads(threads)
    for (Int first = 0; first < rows * width; first += width)
        VECTORS(width, {
            const Vec gate = LOAD(gates + first);
            STORE(output + first, gate / (1.0f + exponential(-gate)) * LOAD(ups + first));
        })
}

void swiglu_gradient(const float *gates, const float *ups, Int rows, Int width, const float *grad, float *d_gates,
                     float *d_ups, Int threads) {
#pragma omp parallel for num_threads(threads)
    for (Int first = 0; first < rows * width; first += width)
        VECTORS(width, {
            const Vec gate = LOAD(gates + first), open = 1.0f / (1.0f + exponential(-gate));
            const Vec passed = LOAD(grad + first) * open;
            STORE(d_gates + first, passed * LOAD(ups + first) * (1.0f + gate * (1.0f - open)));
            STORE(d_ups + first, passed * gate);
        })
}

// For each row: its top logit, the sum of exp(logit - top), and that of its terms times logit - top.
void softmax_sums(const float *logits, Int rows, Int width, double (*sums)[3], Int threads) {
#pragma omp parallel for num_threads(threads)
    for (Int row = 0; row < rows; row++) {
        const float *x = logits + row * width;
        Vec most = (Vec){0} - INFINITY;
        VECTORS(width, {
            const Vec own = load(x + at, count, -INFINITY);
            most = choose(own > most, own, most);
        })
        float top = most[0];
        for (int lane = 1; lane < LANES; lane++) top = most[lane] > top ? most[lane] : top;
        sums[row][0] = top, sums[row][1] = sums[row][2] = 0;
        // In parts, as one float32 sum over a vocabulary would lose its small terms.
        for (Int first = 0; first < width; first += 256) {
            Vec mass = {0}, weighted = {0};
            VECTORS(MIN(width - first, 256), {
                const Vec shifted = load(x + first + at, count, -INFINITY) - top, zero = {0};
                const Vec term = exponential(shifted);
                mass += term;
                weighted += choose(shifted < -80.0f, zero, term * shifted);
            })
            sums[row][1] += total(mass), sums[row][2] += total(weighted);
        }
    }
}

typedef struct { float top, log_sum, entropy, d_chosen, d_entropy; } Known;

// Turns logits into -p * (d_chosen + d_entropy * (log p + entropy)).
void softmax_gradient(float *logits, Int rows, Int width, const Known *known, Int threads) {
#pragma omp parallel for num_threads(threads)
    for (Int row = 0; row < rows; row++) {
        const Known own = known[row];
        const float share = -expf(-own.log_sum);
        VECTORS(width, {
            const Vec shifted = LOAD(logits + row * width) - own.top, zero = {0};
            const Vec factor = own.d_chosen + own.d_entropy * (shifted - own.log_sum + own.entropy);
            STORE(logits + row * width, choose(shifted < -80.0f, zero, exponential(shifted) * share * factor));
        })
    }
}
