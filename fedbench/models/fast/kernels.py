"""The C source of the native convolution. It is in a module because Flower bundles no .c files.

Maps are [sample, position, channel] and kernels [out, tap, in]. The code knows no geometry: a
`Links` table lists, for each target, the pairs that contribute to it, so padding costs nothing.
"""

SOURCE = r"""
#include <stddef.h>

/* A tile is ROWS rows of WIDE vectors: as many sums as the registers hold. */
#ifdef __AVX512F__
enum { BYTES = 64, WIDE = 4 };
#else
enum { BYTES = 32, WIDE = 2 };
#endif
enum { ROWS = 5, LANES = BYTES / sizeof(real), LINE = 64 / sizeof(real) };
/* Samples, and weights, that are worked on together so that they stay in the cache. */
enum { SAMPLES = 20, WEIGHTS = 40000 };

typedef real vector __attribute__((vector_size(BYTES), aligned(sizeof(real)), may_alias));
typedef real half __attribute__((vector_size(BYTES / 2)));
typedef real quad __attribute__((vector_size(4 * sizeof(real))));
typedef long long size;
typedef struct { size pixels, outputs, taps, in, out; } Shape;
/* Target i has the pairs from starts[i] up to starts[i + 1]. */
typedef struct { const size *starts; const size (*pairs)[2]; } Links;

#define TILE static inline __attribute__((always_inline))
#define EACH(i, n) _Pragma("GCC unroll 8") for (int i = 0; i < (n); i++)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
/* Call a tile with a constant number of rows, so that its sums become registers. */
#define WITH_ROWS(left, tile, ...) switch (left) { \
    case 1: tile(1, __VA_ARGS__); break; case 2: tile(2, __VA_ARGS__); break; \
    case 3: tile(3, __VA_ARGS__); break; case 4: tile(4, __VA_ARGS__); break; \
    default: tile(ROWS, __VA_ARGS__); }

/* Load once: GCC would otherwise read the memory again for every product. */
TILE vector load(const real *from) {
    vector v = *(const vector *)from;
#ifdef __AVX__
    __asm__("" : "+v"(v));
#endif
    return v;
}

/* Add the halves of a vector until four lanes are left. */
TILE quad folded(vector v) {
    union { vector whole; half halves[2]; quad quads[LANES / 4]; } u = {v};
    if (LANES > 4) u.halves[0] += u.halves[1];
    if (LANES > 8) u.quads[0] += u.quads[LANES / 16];
    return u.quads[0];
}

/* Write the sums of the lanes of two vectors. */
TILE void store_totals(vector first, vector second, real *to) {
    quad a = folded(first), b = folded(second);
    quad s = (quad){a[0], b[0], a[1], b[1]} + (quad){a[2], b[2], a[3], b[3]};
    to[0] = s[0] + s[2];
    to[1] = s[1] + s[3];
}

/* A small map uses a weight so seldom that the next block must arrive during this one. */
typedef struct { const real *next, *end; } Ahead;
TILE void fetch(Ahead *ahead) {
    if (ahead->next < ahead->end) {
        EACH(line, 2) __builtin_prefetch(ahead->next + line * LINE, 0, 2);
        ahead->next += 2 * LINE;
    }
}

/* y[r, q, v] = the sum over q's (pixel, tap) of x[r, pixel, :] . w[v, tap, :] */
TILE void dots(int rows, Shape s, Links links, size q, Ahead *ahead,
               const real *x, const real *w, real *y) {
    vector sums[ROWS][WIDE];
    EACH(r, rows) EACH(v, WIDE) sums[r][v] = (vector){0};
    for (size j = links.starts[q]; j < links.starts[q + 1]; j++) {
        const real *a = x + links.pairs[j][0] * s.in, *b = w + links.pairs[j][1] * s.in;
        for (const real *end = a + s.in; a < end; a += LANES, b += LANES) {
            vector right[WIDE];
            fetch(ahead);
            EACH(v, WIDE) right[v] = load(b + v * s.taps * s.in);
            EACH(r, rows) {
                vector left = load(a + r * s.pixels * s.in);
                EACH(v, WIDE) sums[r][v] += left * right[v];
            }
        }
    }
    EACH(r, rows) EACH(v, WIDE / 2)
        store_totals(sums[r][2 * v], sums[r][2 * v + 1], y + (r * s.outputs + q) * s.out + 2 * v);
}

/* Where the terms of `scaled_sums` lie: how far apart rows are, and its successive terms. */
typedef struct { size g_row, g_term, b_term, c_row; } Strides;

/* c[r, :] (+)= the sum over the target's (q, p), and over terms, of g[r, q] * b[p, :] */
TILE void scaled_sums(int rows, Shape s, Links links, size target, size terms, Strides step,
                      int first, Ahead *ahead, const real *g, const real *b, real *c) {
    vector sums[ROWS][WIDE];
    EACH(r, rows) EACH(v, WIDE) sums[r][v] = (vector){0};
    for (size j = links.starts[target]; j < links.starts[target + 1]; j++) {
        const real *left = g + links.pairs[j][0] * s.out, *row = b + links.pairs[j][1] * s.in;
        for (size k = 0; k < terms; k++, left += step.g_term, row += step.b_term) {
            vector right[WIDE];
            fetch(ahead);
            EACH(v, WIDE) right[v] = load(row + v * LANES);
            EACH(r, rows) EACH(v, WIDE) sums[r][v] += left[r * step.g_row] * right[v];
        }
    }
    EACH(r, rows) EACH(v, WIDE) {
        vector *to = (vector *)(c + r * step.c_row + target * s.in) + v;
        if (first) *to = sums[r][v]; else *to += sums[r][v];
    }
}

static size block_of(Shape s) { return (WEIGHTS / (s.taps * s.in) / 16 + 1) * 16; }

static Ahead block_after(Shape s, const real *w, size o) {
    size block = block_of(s), row = s.taps * s.in;
    return (Ahead){w + MIN(s.out, o + block) * row, w + MIN(s.out, o + 2 * block) * row};
}

void forward(size n, Shape s, Links links, const real *x, const real *w, real *y) {
    for (size i0 = 0; i0 < n; i0 += SAMPLES)
    for (size o0 = 0, block = block_of(s); o0 < s.out; o0 += block) {
        Ahead ahead = block_after(s, w, o0);
        for (size i = i0; i < MIN(n, i0 + SAMPLES); i += ROWS)
        for (size q = 0; q < s.outputs; q++)
        for (size o = o0; o < MIN(s.out, o0 + block); o += WIDE)
            WITH_ROWS(n - i, dots, s, links, q, &ahead, x + i * s.pixels * s.in,
                      w + o * s.taps * s.in, y + i * s.outputs * s.out + o)
    }
}

void input_gradient(size n, Shape s, Links links, const real *g, const real *w, real *dx) {
    Strides step = {s.outputs * s.out, 1, s.taps * s.in, s.pixels * s.in};
    for (size i0 = 0; i0 < n; i0 += SAMPLES)
    for (size o = 0, block = block_of(s); o < s.out; o += block) {
        Ahead ahead = block_after(s, w, o);
        for (size c = 0; c < s.in; c += WIDE * LANES)
        for (size i = i0; i < MIN(n, i0 + SAMPLES); i += ROWS)
        for (size p = 0; p < s.pixels; p++)
            WITH_ROWS(n - i, scaled_sums, s, links, p, MIN(block, s.out - o), step, o == 0, &ahead,
                      g + i * step.g_row + o, w + o * step.b_term + c, dx + i * step.c_row + c)
    }
}

void kernel_gradient(size n, Shape s, Links links, const real *g, const real *x, real *dw) {
    Strides step = {1, s.outputs * s.out, s.pixels * s.in, s.taps * s.in};
    Ahead none = {0};
    size together = 2 * WEIGHTS / (s.pixels * s.in) + 1;
    for (size i = 0; i < n; i += together)
    for (size o = 0; o < s.out; o += ROWS)
    for (size t = 0; t < s.taps; t++)
    for (size c = 0; c < s.in; c += WIDE * LANES)
        WITH_ROWS(s.out - o, scaled_sums, s, links, t, MIN(together, n - i), step, i == 0, &none,
                  g + i * step.g_term + o, x + i * step.b_term + c, dw + o * step.c_row + c)
}
"""
