// Elementary functions of float32. A scalar and a vector run the same steps, so they give the same bits.
// The coefficients are minimax fits of the relative error. docs/guide/numerics.md has the error bounds.

// One step of Horner's rule.
INLINE f32xN mad_f32xN(f32xN a, f32xN b, f32 c) { return fma_f32xN(a, b, splat_f32xN(c)); }

INLINE f32xN clamp_f32xN(f32xN x, f32 low, f32 high) {
  return at_most_f32xN(at_least_f32xN(x, splat_f32xN(low)), splat_f32xN(high));
}

// Adding 0x1.8p23 rounds to an integer, and leaves that integer in the low bits. `rounded` is such a sum, of n + 254.
// This gives (1 + p) * 2^n in two steps, so that the result can be subnormal or infinite. A product that underflows is
// many times slower than others. So callers clamp n at -254, where both factors are zero, as in a masked softmax.
INLINE f32xN scale_f32xN(f32xN p, f32xN rounded) {
#if defined(__AVX512F__) && BYTES >= 16
  u16 above;
  __asm__("vcmpneqps %2, %1, %0" : "=k"(above) : "v"(rounded), "v"(splat_f32xN(0x1.8p23f)));
  __asm__("vscalefps %2, %1, %0%{%3%}%{z%}" : "=v"(p) : "v"(p + 1), "v"(rounded - (0x1.8p23f + 254)), "Yk"(above));
  return p;
#else
  u32xN both = AS(u32xN, rounded), half = both >> 1 << 23;
  return fma_f32xN(p, AS(f32xN, half), AS(f32xN, half)) * AS(f32xN, (both << 23) - half);
#endif
}

// a + b * x. Polynomials are built from these pairs where a short chain of operations matters most.
INLINE f32xN line_f32xN(f32xN x, f32 a, f32 b) { return mad_f32xN(x, splat_f32xN(b), a); }

// x - n * log(2). The first product is exact.
INLINE f32xN less_log2s_f32xN(f32xN x, f32xN n) {
  return fma_f32xN(n, splat_f32xN(-0x1.7f7d1cp-20f), fma_f32xN(n, splat_f32xN(-0x1.62e4p-1f), x));
}

INLINE f32xN exp_f32xN(f32xN x) {
  f32xN near = clamp_f32xN(x, -176, 89), rounded = line_f32xN(near, 0x1.8p23f + 254, 1.44269504f);
  f32xN r = less_log2s_f32xN(near, rounded - (0x1.8p23f + 254)), z = r * r;
  f32xN p = fma_f32xN(z, splat_f32xN(0.0013814517f), line_f32xN(r, 0.041668393f, 0.008368756f));
  p = fma_f32xN(p, z, line_f32xN(r, 0.49999994f, 0.1666652f));
  return scale_f32xN(fma_f32xN(p, z, r), rounded);
}

INLINE f32xN exp2_f32xN(f32xN x) {
  f32xN near = clamp_f32xN(x, -254, 129), rounded = near + (0x1.8p23f + 254);
  f32xN r = near - (rounded - (0x1.8p23f + 254)), z = r * r;
  f32xN p = fma_f32xN(line_f32xN(r, 0.0013398874f, 0.00015353362f), z, line_f32xN(r, 0.055503324f, 0.009618437f));
  p = mad_f32xN(mad_f32xN(p, r, 0.24022648f), r, 0.6931472f);
  return scale_f32xN(p * r, rounded);
}

INLINE f32xN expm1_f32xN(f32xN x) {
  f32xN near = clamp_f32xN(x, -20, 89);
  f32xN rounded = mad_f32xN(near, splat_f32xN(1.44269504f), 0x1.8p23f + 126);
  f32xN r = less_log2s_f32xN(near, rounded - (0x1.8p23f + 126));
  f32xN p = mad_f32xN(mad_f32xN(splat_f32xN(0.0013882514f), r, 0.008366558f), r, 0.0416672f);
  p = fma_f32xN(mad_f32xN(mad_f32xN(p, r, 0.16666543f), r, 0.49999997f), r * r, r);
  f32xN half = AS(f32xN, AS(u32xN, rounded) << 23);  // 2^n itself could overflow
  return select_f32xN(MASK(abs_f32xN(x) < 0x1p-25f), x, fma_f32xN(p, half, half - 0.5f) * 2);
}

// With x = 2^n * m and m near one, log(m). It stores n, which is log(x) itself if that isn't finite.
INLINE f32xN split_log_f32xN(f32xN x, f32xN *n) {
  i32xN tiny = MASK(x < 0x1p-126f);
  i32xN bits = AS(i32xN, select_f32xN(tiny, x * 0x1p23f, x)) - 0x3f3504f3;
  f32xN f = AS(f32xN, (bits & 0x7fffff) + 0x3f3504f3) - 1;
  f32xN special = select_f32xN(MASK(x == 0), splat_f32xN(-__builtin_inff()), AS(f32xN, AS(i32xN, x) | tiny));
  *n = select_f32xN(MASK(x > 0) & MASK(x < __builtin_inff()), to_f32_i32xN((bits >> 23) - (tiny & 23)), special);
  f32xN p = mad_f32xN(mad_f32xN(splat_f32xN(-0.07621867f), f, 0.12904502f), f, -0.13242985f);
  p = mad_f32xN(mad_f32xN(mad_f32xN(p, f, 0.14181812f), f, -0.16609082f), f, 0.20001975f);
  p = mad_f32xN(mad_f32xN(mad_f32xN(p, f, -0.25001583f), f, 0.33333325f), f, -0.49999988f);
  return fma_f32xN(p, f * f, f);
}

INLINE f32xN log_f32xN(f32xN x) {
  f32xN n, rest = split_log_f32xN(x, &n);
  return fma_f32xN(n, splat_f32xN(0x1.62e4p-1f), fma_f32xN(n, splat_f32xN(0x1.7f7d1cp-20f), rest));
}

INLINE f32xN log2_f32xN(f32xN x) {
  f32xN n, rest = split_log_f32xN(x, &n);
  return fma_f32xN(rest, splat_f32xN(1.44269504f), n);
}

// The quotient makes up for what the sum lost in rounding.
INLINE f32xN log1p_f32xN(f32xN x) {
  f32xN sum = x + 1, lost = x - (sum - 1);
  f32xN y = log_f32xN(sum) + select_f32xN(MASK(abs_f32xN(lost) > 0), lost / sum, splat_f32xN(0));
  return select_f32xN(MASK(sum == 1), x, y);
}

// Finishes an odd function that rises to one, given its value at `size`, the magnitude of x.
INLINE f32xN saturate_f32xN(f32xN y, f32xN x, f32xN size, f32 limit) {
  f32xN one = splat_f32xN(1);
  y = select_f32xN(MASK(size >= limit), one, at_most_f32xN(y, one));
  return AS(f32xN, AS(i32xN, y) | (AS(i32xN, x) ^ AS(i32xN, size)));
}

INLINE f32xN tanh_f32xN(f32xN x) {
  f32xN size = abs_f32xN(x), z = x * x;
  f32xN p = mad_f32xN(mad_f32xN(splat_f32xN(1.33842954e-08f), z, 2.0635825e-05f), z, 0.0034974578f);
  f32xN q = mad_f32xN(mad_f32xN(splat_f32xN(7.790251e-07f), z, 0.00032885178f), z, 0.025884362f);
  p = mad_f32xN(mad_f32xN(p, z, 0.13382688f), z, 1);
  q = mad_f32xN(mad_f32xN(q, z, 0.46716008f), z, 1);
  return saturate_f32xN(size * p / q, x, size, 9.01f);
}

INLINE f32xN erf_f32xN(f32xN x) {
  f32xN size = abs_f32xN(x), z = x * x;
  f32xN p = mad_f32xN(mad_f32xN(splat_f32xN(2.2417291e-06f), z, 0.0002751076f), z, 0.0030921046f);
  f32xN q = mad_f32xN(mad_f32xN(splat_f32xN(3.9577408e-05f), z, 0.0010098473f), z, 0.01360622f);
  p = mad_f32xN(mad_f32xN(mad_f32xN(p, z, 0.050661482f), z, 0.17398247f), z, 1.1283792f);
  q = mad_f32xN(mad_f32xN(mad_f32xN(q, z, 0.10739967f), z, 0.4875226f), z, 1);
  return saturate_f32xN(size * p / q, x, size, 3.92f);
}

OUTLINE f32xN far_wave_f32xN(f32xN x, f32xN y, i32xN far, int cosine) {
  for (int k = 0; k < N; k++) {
    f32 at = ((f32 *)&x)[k];
    if (((i32 *)&far)[k]) ((f32 *)&y)[k] = cosine ? __builtin_cosf(at) : __builtin_sinf(at);
  }
  return y;
}

// The sine or the cosine, as plus or minus the sine of the distance to the nearest zero.
INLINE f32xN wave_f32xN(f32xN x, int cosine) {
  f32xN size = abs_f32xN(x);
  f32xN rounded = cosine ? mad_f32xN(size, splat_f32xN(0.318309886f), 0.5f) + 0x1.8p23f
                         : mad_f32xN(size, splat_f32xN(0.318309886f), 0x1.8p23f);
  f32xN n = cosine ? rounded - 0x1.8p23f - 0.5f : rounded - 0x1.8p23f;
#if defined(__FMA__) || defined(__aarch64__)
  f32xN r = fma_f32xN(n, splat_f32xN(-0x1.921fb6p1f), size);
  r = fma_f32xN(n, splat_f32xN(0x1.ee59dap-49f), fma_f32xN(n, splat_f32xN(0x1.777a5cp-24f), r));
  i32xN far = MASK(size > 0x1p17f);
#else
  f32xN r = size - n * 0x1.921ep1f - n * 0x1.b544p-15f - n * 0x1.0b46p-33f - n * 0x1.1a6264p-53f;
  i32xN far = MASK(size > 300);
#endif
  f32xN z = r * r;
  f32xN p = mad_f32xN(mad_f32xN(splat_f32xN(2.5962695e-06f), z, -0.00019805404f), z, 0.008333011f);
  f32xN y = clamp_f32xN(fma_f32xN(mad_f32xN(p, z, -0.16666658f), z * r, r), -1, 1);
  u32xN sign = AS(u32xN, rounded) << 31;
  y = AS(f32xN, AS(u32xN, y) ^ (cosine ? sign : sign ^ AS(u32xN, x) ^ AS(u32xN, size)));
  return __builtin_expect(bits_i32xN(far), 0) ? far_wave_f32xN(x, y, far, cosine) : y;
}

INLINE f32xN sin_f32xN(f32xN x) { return wave_f32xN(x, 0); }

INLINE f32xN cos_f32xN(f32xN x) { return wave_f32xN(x, 1); }
