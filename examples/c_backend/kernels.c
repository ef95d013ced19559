/* Three of tritspec's kernels in plain C, written from spec/. All arrays are row-major.
 *
 * Build with -ffp-contract=off and without -ffast-math (ARITH-1). Then each float operator below is one
 * float32 operation with one rounding, and the results have the reference's exact bits.
 */
#include <math.h>
#include <stddef.h>
#include <stdint.h>

enum { STRIDES = 16 };

/* ARITH-1: a maximum keeps a NaN, which fmaxf would drop. */
static float maximum(float a, float b) { return a > b || isnan(a) ? a : b; }

/* NORM-1. x and y are [runs, width], and gain is [width]. */
void rms_norm(const float *x, const float *gain, float epsilon, size_t runs, size_t width, float *y) {
    for (size_t run = 0; run < runs; run++, x += width, y += width) {
        /* ARITH-3: sixteen partial sums, which are then added from left to right. */
        float partial[STRIDES] = {0};
        for (size_t i = 0; i < width; i++)
            partial[i % STRIDES] += x[i] * x[i];
        float total = 0;
        for (size_t j = 0; j < STRIDES; j++)
            total += partial[j];

        float inverse = 1 / sqrtf(total / (float)width + epsilon);
        for (size_t i = 0; i < width; i++)
            y[i] = (x[i] * inverse) * gain[i];
    }
}

/* INPUT-1. x and codes are [groups, group], and scales is [groups]. */
void quantize_inputs(const float *x, size_t groups, size_t group, int8_t *codes, float *scales) {
    for (size_t g = 0; g < groups; g++, x += group, codes += group) {
        float largest = 0;
        for (size_t c = 0; c < group; c++)
            largest = maximum(largest, fabsf(x[c]));
        scales[g] = maximum(largest / 127, 0x1p-126f);

        for (size_t c = 0; c < group; c++) {
            float code = rintf(x[c] / scales[g]); /* multiplying by a reciprocal would give other codes */
            codes[c] = isnan(code) ? 0 : (int8_t)code;
        }
    }
}

/* ARITH-4: integers add exactly in any order, so the compiler is free to vectorise this loop. */
static int32_t dot(const int8_t *a, const int8_t *b, size_t length) {
    int32_t total = 0;
    for (size_t c = 0; c < length; c++)
        total += a[c] * b[c];
    return total;
}

/* LINEAR-1, for one plane with no sub-groups and no offset.
 *
 *   inputs  [rows, groups, group]       input_scales  [rows, groups]
 *   codes   [outputs, groups, group]    scales        [outputs, groups]       y  [rows, outputs]
 */
void linear(const int8_t *inputs, const float *input_scales, const int8_t *codes, const float *scales,
            size_t rows, size_t outputs, size_t groups, size_t group, float *y) {
    /* Outputs come first, so that a row of weights is read from memory once for all the input rows. */
    for (size_t o = 0; o < outputs; o++) {
        for (size_t r = 0; r < rows; r++) {
            float total = 0;
            for (size_t g = 0; g < groups; g++) { /* a float sum: the order of the groups is fixed */
                size_t weight = o * groups + g;
                size_t input = r * groups + g;
                int32_t product = dot(codes + weight * group, inputs + input * group, group);
                total += (scales[weight] * input_scales[input]) * (float)product;
            }
            y[r * outputs + o] = total;
        }
    }
}
