// Mamba-1's scan on a CPU, in float32. selective.py calls this, and has the formula.

#include <stdlib.h>

#include "../../device/vectors.h"

typedef struct {
    float *steps, *values, *writes, *reads, *rates, *first, *outputs, *last;
    Int rows, tokens, channels, size;
} Scan;

// A state that decays without input would pass through subnormal numbers, which are slow.
INLINE Vec flushed(Vec x) { return choose((x > -1e-30f) & (x < 1e-30f), (Vec){0}, x); }

// One vector of a row's channels. With `states`, it keeps each token's instead of any result.
INLINE void forward(const Scan *s, Int row, Int at, Int count, Vec *states) {
    Vec rates[s->size], state[s->size];
    for (Int n = 0; n < s->size; n++)
        rates[n] = LOAD(s->rates + n * s->channels), state[n] = LOAD(s->first + (row * s->size + n) * s->channels);
    for (Int t = row * s->tokens; t < (row + 1) * s->tokens; t++) {
        const Vec step = LOAD(s->steps + t * s->channels), value = LOAD(s->values + t * s->channels);
        Vec output = {0};
        for (Int n = 0; n < s->size; n++) {
            const Vec decay = exponential(step * rates[n]), kept = flushed(decay * state[n]);
            state[n] = kept + s->writes[t * s->size + n] * value;
            output += s->reads[t * s->size + n] * state[n];
            if (states) *states++ = decay, *states++ = kept;
        }
        if (!states) STORE(s->outputs + t * s->channels, output);
    }
    for (Int n = 0; !states && n < s->size; n++) STORE(s->last + (row * s->size + n) * s->channels, state[n]);
}

// `sums` gets the gradients of each write and read, by lane.
INLINE void backward(const Scan *s, const Scan *d, Int row, Int at, Int count, const Vec *states, Vec *sums) {
    Vec d_rates[s->size], d_state[s->size];
    for (Int n = 0; n < s->size; n++) d_rates[n] = (Vec){0}, d_state[n] = LOAD(d->last + (row * s->size + n) * s->channels);
    for (Int own = s->tokens; own--;) {
        const Int t = row * s->tokens + own, place = t * s->channels;
        const Vec step = LOAD(s->steps + place), value = LOAD(s->values + place), grad = LOAD(d->outputs + place);
        Vec d_step = {0}, d_value = {0};
        for (Int n = 0, i = 2 * own * s->size; n < s->size; n++, i += 2) {
            const float write = s->writes[t * s->size + n];
            const Vec whole = d_state[n] + s->reads[t * s->size + n] * grad, d_exponent = whole * states[i + 1];
            sums[i] += whole * value, sums[i + 1] += grad * (states[i + 1] + write * value);
            d_value += write * whole, d_step += d_exponent * LOAD(s->rates + n * s->channels);
            d_rates[n] += d_exponent * step, d_state[n] = flushed(whole * states[i]);
        }
        STORE(d->steps + place, d_step), STORE(d->values + place, d_value);
    }
    for (Int n = 0, place = row * s->size * s->channels; n < s->size; n++, place += s->channels)
        STORE(d->rates + place, d_rates[n]), STORE(d->first + place, d_state[n]);
}

// With `d`, it fills that with the gradients, given those of the outputs and the last states.
void scan(const Scan *s, const Scan *d, Int threads) {
    const Int numbers = s->tokens * s->size;
#pragma omp parallel for num_threads(threads)
    for (Int row = 0; row < s->rows; row++) {
        if (!d) {
            VECTORS(s->channels, { forward(s, row, at, count, 0); })
            continue;
        }
        Vec *states = calloc(4 * numbers, sizeof(Vec)), *sums = states + 2 * numbers;
        VECTORS(s->channels, { forward(s, row, at, count, states), backward(s, d, row, at, count, states, sums); })
        for (Int i = 0; i < numbers; i++)
            d->writes[row * numbers + i] = total(sums[2 * i]), d->reads[row * numbers + i] = total(sums[2 * i + 1]);
        free(states);
    }
}
