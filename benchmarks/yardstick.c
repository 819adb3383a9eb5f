/* MDEG on Forsaken, hand-vectorised: 64 starts advance together in registers. It has no statuses or guards. */
#include <math.h>

#define LANES 64

/* Solves starts [first, last) in place; x and y have a multiple of LANES entries. */
void solve(float *restrict xs, float *restrict ys, int first, int last, float step, float tol, int max_evals) {
    for (int block = first; block < last; block += LANES) {
        float x[LANES], y[LANES], anchor_x[LANES] = {0}, anchor_y[LANES] = {0};
        float next_x[LANES] = {0}, next_y[LANES] = {0}, best[LANES] = {0};
        int phase[LANES] = {0}, running = 1;
        for (int i = 0; i < LANES; i++) x[i] = xs[block + i], y[i] = ys[block + i];
        for (int evals = 0; running && evals < max_evals; evals++) {
            running = 0;
#pragma omp simd reduction(| : running)
            for (int i = 0; i < LANES; i++) {
                float a = x[i], b = y[i];
                float u = b - 0.45f + a * (0.5f + a * a * (a * a - 2)), v = b * (0.5f + b * b * (b * b - 2)) - a;
                float squared = u * u + v * v, length = sqrtf(squared);
                float za = phase[i] ? anchor_x[i] : a, zb = phase[i] ? anchor_y[i] : b;
                float alpha = (u * (za - a) + v * (zb - b)) / squared, distance = alpha * length;
                int farther = (phase[i] <= 1) | (distance - best[i] > 1e-3f * step * length);
                int explore = farther & (phase[i] < 100), unsolved = length > tol;
                float candidate_a = alpha > 0 ? za - alpha * u : a, candidate_b = alpha > 0 ? zb - alpha * v : b;
                float na = farther ? candidate_a : next_x[i], nb = farther ? candidate_b : next_y[i];
                float ta = explore ? a - step * u : na, tb = explore ? b - step * v : nb;
                x[i] = unsolved ? ta : a, y[i] = unsolved ? tb : b;
                anchor_x[i] = za, anchor_y[i] = zb, next_x[i] = na, next_y[i] = nb, best[i] = distance;
                phase[i] = explore ? phase[i] + 1 : 0;
                running |= unsolved;
            }
        }
        for (int i = 0; i < LANES; i++) xs[block + i] = x[i], ys[block + i] = y[i];
    }
}
