// Types, masks and arithmetic. support.py explains the notation.
// Inline assembly serves where gcc and clang name a builtin differently, and it fits registers of any width.

typedef T TxN __attribute__((vector_size(N * SIZE)));

typedef T Tx1;

INLINE TxN splat_TxN(T x) { return (TxN){EACH(x)}; }

INLINE TxN iota_TxN(void) { return (TxN){EACH(i)}; }

INLINE TxN select_TxN(MxN m, TxN a, TxN b) { return (TxN)((m & (MxN)a) | (~m & (MxN)b)); }

INLINE Tx1 select_Tx1(Mx1 m, Tx1 a, Tx1 b) { return m ? a : b; }

// One bit for each lane of a mask.
INLINE u32 bits_TxN(TxN m) {
  u32 bits = 0;
#if defined(__AVX512DQ__) && BYTES == 64 && SIZE == 4
  __asm__("vpmovd2m %1, %0" : "=k"(bits) : "v"(m));
#elif defined(__AVX512DQ__) && BYTES == 64
  __asm__("vpmovq2m %1, %0" : "=k"(bits) : "v"(m));
#elif defined(__AVX__) && BYTES >= 16
  __asm__("vmovmsk{p} %1, %0" : "=r"(bits) : "x"(m));
#elif defined(__SSE2__) && BYTES == 16
  __asm__("movmsk{p} %1, %0" : "=r"(bits) : "x"(m));
#elif defined(__aarch64__) && N == 4
  TxN sum = m & (TxN){EACH(1 << i)};
  __asm__("addv %s0, %0.4s" : "+w"(sum));
  bits = sum[0];
#else
  for (int k = 0; k < N; k++) bits |= m[k] & 1 << k;
#endif
  return bits;
}

INLINE u32 bits_Tx1(Tx1 m) { return m & 1; }

INLINE int all_TxN(TxN m) { return bits_TxN(m) == (1u << N) - 1; }

// Where step * lane + start >= 0. The step is small.
INLINE i32xN ramp_i32xN(i32 step, i64 start) {
  i32 near = start < -(1 << 30) ? -(1 << 30) : start > 1 << 30 ? 1 << 30 : start;
  return iota_i32xN() * step > -1 - near;
}

// a - b, or as good as that for comparing with the number of a lane.
INLINE i32 gap_i64x1(i64 a, i64 b) {
  i64 gap;
  if (__builtin_sub_overflow(a, b, &gap)) gap = a < b ? -1 : 64;
  return gap < -1 ? -1 : gap > 64 ? 64 : gap;
}

INLINE FxN fma_FxN(FxN a, FxN b, FxN c) {
#if defined(__clang__)
#pragma clang fp contract(on)
  return a * b + c;
#elif defined(__FMA__) && BYTES == 64
  return __builtin_ia32_vfmadd{p}512_mask(a, b, c, -1, 4);
#elif defined(__FMA__) && BYTES == 32
  return __builtin_ia32_vfmadd{p}256(a, b, c);
#elif defined(__FMA__) && BYTES == 16
  return __builtin_ia32_vfmadd{p}(a, b, c);
#elif defined(__aarch64__) && N == 4
  return __builtin_aarch64_fmav4sf(a, b, c);
#elif defined(__FMA__) || defined(__aarch64__)
  return (FxN){EACH(LIBM(fma)(a[i], b[i], c[i]))};
#else
  return a * b + c;
#endif
}

INLINE Fx1 fma_Fx1(Fx1 a, Fx1 b, Fx1 c) {
#if defined(__FMA__) || defined(__aarch64__)
  return LIBM(fma)(a, b, c);
#else
  return a * b + c;
#endif
}

// Sends every live vector to the stack. Or else gcc may keep those in registers, and spill the sums of a hot loop.
INLINE void make_room_i32x1(void) {
#ifdef __x86_64__
  __asm__ volatile("" ::: "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10",
                   "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");
#endif
#ifdef __AVX512F__
  __asm__ volatile("" ::: "xmm16", "xmm17", "xmm18", "xmm19", "xmm20", "xmm21", "xmm22", "xmm23", "xmm24", "xmm25",
                   "xmm26", "xmm27", "xmm28", "xmm29", "xmm30", "xmm31");
#endif
}

// The larger of the two, and a if either is NaN.
INLINE FxN at_least_FxN(FxN a, FxN b) {
#if defined(__AVX__) && BYTES >= 16
  FxN r;
  __asm__("vmax{p} %2, %1, %0" : "=v"(r) : "v"(b), "v"(a));
  return r;
#else
  return select_FxN(MASK(b > a), b, a);
#endif
}

INLINE FxN at_most_FxN(FxN a, FxN b) {
#if defined(__AVX__) && BYTES >= 16
  FxN r;
  __asm__("vmin{p} %2, %1, %0" : "=v"(r) : "v"(b), "v"(a));
  return r;
#else
  return select_FxN(MASK(b < a), b, a);
#endif
}

// A true mask is a NaN. The test of b is off the chain of a running maximum in a, and vanishes for a constant.
INLINE FxN max_FxN(FxN a, FxN b) { return AS(FxN, AS(MxN, at_least_FxN(a, b)) | MASK(b != b)); }

INLINE FxN min_FxN(FxN a, FxN b) { return AS(FxN, AS(MxN, at_most_FxN(a, b)) | MASK(b != b)); }

INLINE TxN max_TxN(TxN a, TxN b) { return select_TxN(MASK(b > a), b, a); }

INLINE TxN min_TxN(TxN a, TxN b) { return select_TxN(MASK(b < a), b, a); }

INLINE FxN abs_FxN(FxN a) { return AS(FxN, AS(UxN, a) & ~(Ux1)0 >> 1); }

INLINE TxN abs_TxN(TxN a) { return select_TxN(MASK(a < 0), -a, a); }

INLINE FxN copysign_FxN(FxN a, FxN b) { return AS(FxN, AS(UxN, abs_FxN(a)) | (AS(UxN, b) & ~(~(Ux1)0 >> 1))); }

INLINE FxN sqrt_FxN(FxN a) {
#if defined(__AVX__) && BYTES >= 16
  __asm__("vsqrt{p} %0, %0" : "+v"(a));
#elif defined(__SSE2__) && BYTES == 16
  __asm__("sqrt{p} %0, %0" : "+x"(a));
#elif defined(__aarch64__) && N == 4
  __asm__("fsqrt %0.4s, %0.4s" : "+w"(a));
#else
  a = (FxN){EACH(LIBM(sqrt)(a[i]))};
#endif
  return a;
}

INLINE Fx1 sqrt_Fx1(Fx1 a) { return LIBM(sqrt)(a); }

INLINE FxN rsqrt_FxN(FxN a) { return 1 / sqrt_FxN(a); }

INLINE FxN round_FxN(FxN a) {
#if defined(__AVX512F__) && BYTES >= 16
  __asm__("vrndscale{p} $8, %0, %0" : "+v"(a));
  return a;
#elif defined(__AVX__) && BYTES >= 16
  __asm__("vround{p} $8, %0, %0" : "+x"(a));
  return a;
#else
  // From `whole` on, a float has no fraction.
  T whole = SIZE == 4 ? 0x1p23 : 0x1p52;
  FxN size = abs_FxN(a);
  return select_FxN(MASK(size < whole), copysign_FxN(size + whole - whole, a), a);
#endif
}

INLINE FxN floor_FxN(FxN a) {
  FxN near = round_FxN(a);
  return select_FxN(MASK(near > a), near - 1, near);
}

INLINE FxN ceil_FxN(FxN a) { return -floor_FxN(-a); }

INLINE FxN trunc_FxN(FxN a) { return copysign_FxN(floor_FxN(abs_FxN(a)), a); }

INLINE TxN shl_TxN(TxN a, TxN n) { return (TxN)((UxN)a << ((UxN)n & (8 * SIZE - 1))) & MASK((UxN)n < 8 * SIZE); }

INLINE TxN shr_TxN(TxN a, TxN n) { return a >> ((n | MASK((UxN)n >= 8 * SIZE)) & (8 * SIZE - 1)); }

// Dividing the lowest integer by -1 would trap, as dividing by zero would.
INLINE TxN quotient_TxN(TxN a, TxN b) {
  TxN unsafe = MASK(b == 0) | MASK(b == -1);
  return select_TxN(unsafe, a * b, a / select_TxN(unsafe, splat_TxN(1), b));
}

INLINE TxN remainder_TxN(TxN a, TxN b) { return a % select_TxN(MASK(b == 0) | MASK(b == -1), splat_TxN(1), b); }

INLINE i32xN mulhi_i32xN(i32xN a, i32xN b) {
#if defined(__AVX2__) && N >= 4
  u64xH even, odd;
  __asm__("vpmuludq %2, %1, %0" : "=v"(even) : "v"(a), "v"(b));
  __asm__("vpmuludq %2, %1, %0" : "=v"(odd) : "v"((u64xH)a >> 32), "v"((u64xH)b >> 32));
  return (i32xN)(even >> 32 | (odd & 0xffffffff00000000));
#else
  return (i32xN){EACH(mulhi_i32x1(a[i], b[i]))};
#endif
}

INLINE i32x1 mulhi_i32x1(i32x1 a, i32x1 b) { return (u64)(u32)a * (u32)b >> 32; }

INLINE i32xN dot2_i32xN(i32xN a, i32xN b, i32xN c) {
#if defined(__AVX2__) && N >= 4
  i32xN products;
  __asm__("vpmaddwd %2, %1, %0" : "=v"(products) : "v"(a), "v"(b));
  return c + products;
#else
  return c + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
}

// Around assembly that updates a register, gcc would copy and spill a tile's sums at every step.
INLINE i32xN dot4_i32xN(i32xN a, i32xN b, i32xN c) {
#if defined(__AVX512VNNI__) && N == 16 && !defined(__clang__)
  c = __builtin_ia32_vpdpbusd_v16si(c, a, b);
#elif defined(__AVXVNNI__) && N == 8 && !defined(__clang__)
  c = __builtin_ia32_vpdpbusd_v8si(c, a, b);
#elif defined(__AVX512VNNI__) && N >= 4
  __asm__("vpdpbusd %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
#elif defined(__AVXVNNI__) && N >= 4
  __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
#else
  for (int shift = 0; shift < 32; shift += 8) c += (a >> shift & 255) * (b << (24 - shift) >> 24);
#endif
  return c;
}

INLINE i32xN e2m1_bits_i32xN(i32xN codes) {
  const i32 sizes[] = {0, 0x3f000000, 0x3f800000, 0x3fc00000, 0x40000000, 0x40400000, 0x40800000, 0x40c00000};
#if defined(__AVX512F__) && N == 16
  __asm__("vpermd %2, %1, %0" : "=v"(codes) : "v"(codes), "v"((i32xN){EACH(sizes[i & 7] | (i & 8) << 28)}));
  return codes;
#elif defined(__AVX2__) && N == 8
  // The table has only eight entries. Each also holds its own number, which cancels all of the code but its sign.
  i32xN found;
  __asm__("vpermd %2, %1, %0" : "=v"(found) : "v"(codes), "v"((i32xN){EACH(sizes[i] ^ i << 28)}));
  return found ^ codes << 28;
#else
  return (i32xN){EACH(sizes[codes[i] & 7])} | (codes & 8) << 28;
#endif
}

INLINE f32xN dot2_bf16_f32xN(i32xN a, i32xN b, f32xN c) {
#if defined(__AVX512BF16__) && N == 16 && !defined(__clang__)
#if __GNUC__ >= 13
  typedef __bf16 pairs __attribute__((vector_size(64)));
#else
  typedef short pairs __attribute__((vector_size(64)));
#endif
  return __builtin_ia32_dpbf16ps_v16sf(c, (pairs)a, (pairs)b);
#elif defined(__AVX512BF16__) && N >= 4
  __asm__("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
#else
  c = fma_f32xN(AS(f32xN, a & ~0xffff), AS(f32xN, b & ~0xffff), c);
  return fma_f32xN(AS(f32xN, a << 16), AS(f32xN, b << 16), c);
#endif
}

// The index algebra's division rounds down, and gives zero for a divisor of zero.
INLINE i64 modulo_i64x1(i64 a, i64 b) {
  i64 rest = remainder_i64x1(a, b);
  return rest && (rest ^ b) < 0 ? rest + b : rest;
}

INLINE i64 floordiv_i64x1(i64 a, i64 b) {
  i64 rest = remainder_i64x1(a, b);
  return quotient_i64x1(a, b) - (rest && (rest ^ b) < 0);
}
