// Conversions. A float of 8 or 16 bits is held as its bits, in a lane of 32.

INLINE TxH low_TxN(TxN v) { return ((union { TxN whole; TxH halves[2]; }){v}).halves[0]; }

INLINE TxH high_TxN(TxN v) { return ((union { TxN whole; TxH halves[2]; }){v}).halves[1]; }

INLINE TxN join_TxN(TxH a, TxH b) {
#if defined(__clang__) || __GNUC__ >= 12
  return __builtin_shufflevector(a, b, EACH(i));
#else
  return ((union { TxH halves[2]; TxN whole; }){{a, b}}).whole;
#endif
}

// gcc would take these three in halves.
INLINE i64xN to_i64_i32xN(i32xN v) {
#if defined(__AVX2__) && N >= 4
  i64xN r;
  __asm__("vpmovsxdq %1, %0" : "=v"(r) : "v"(v));
  return r;
#else
  return __builtin_convertvector(v, i64xN);
#endif
}

INLINE f64xN to_f64_i32xN(i32xN v) {
#if defined(__AVX2__) && N >= 4
  f64xN r;
  __asm__("vcvtdq2pd %1, %0" : "=v"(r) : "v"(v));
  return r;
#else
  return __builtin_convertvector(v, f64xN);
#endif
}

INLINE f64xN to_f64_f32xN(f32xN v) {
#if defined(__AVX2__) && N >= 4
  f64xN r;
  __asm__("vcvtps2pd %1, %0" : "=v"(r) : "v"(v));
  return r;
#else
  return __builtin_convertvector(v, f64xN);
#endif
}

INLINE f32xN to_f32_i32xN(i32xN v) { return __builtin_convertvector(v, f32xN); }

INLINE f32x1 to_f32_i32x1(i32x1 v) { return v; }

INLINE f32xN from_bf16_i32xN(i32xN v) { return AS(f32xN, (u32xN)v << 16); }

INLINE i32xN to_bf16_f32xN(f32xN x) {
  u32xN bits = AS(u32xN, select_f32xN(MASK(x != x), splat_f32xN(__builtin_nanf("")), x));
  return (i32xN)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

// A float of `width` bits, of which `fraction` follow the point. Codes from `special` up are infinite or NaN.
INLINE f32xN decode_i32xN(i32xN v, int width, int fraction, int special) {
  int bias = (1 << (width - fraction - 2)) - 1;
  i32xN size = v & ((1 << (width - 1)) - 1);
  i32xN normal = ((size << (23 - fraction)) + ((127 - bias) << 23)) | (MASK(size >= special) & 0x7f800000);
  f32xN tiny = to_f32_i32xN(size) / (f32)(1 << (bias + fraction - 1));
  return AS(f32xN, select_i32xN(MASK(size < 1 << fraction), AS(i32xN, tiny), normal) | (v ^ size) << (32 - width));
}

// Rounds halves to even. What is too large becomes the code `top`.
INLINE i32xN encode_f32xN(f32xN x, int width, int fraction, int top) {
  int bias = (1 << (width - fraction - 2)) - 1, dropped = 23 - fraction;
  i32xN size = AS(i32xN, abs_f32xN(x));
  i32xN normal = (size - ((127 - bias) << 23) + (1 << (dropped - 1)) - 1 + (size >> dropped & 1)) >> dropped;
  // Adding a float whose last place is the smallest subnormal does the rounding.
  i32 anchor = (128 - bias + dropped) << 23;
  i32xN tiny = AS(i32xN, abs_f32xN(x) + AS(f32, anchor)) - anchor;
  i32xN code = select_i32xN(MASK(size < (128 - bias) << 23), tiny, min_i32xN(normal, splat_i32xN(top)));
  return code | (MASK(x != x) & ((1 << (width - 1)) - 1)) | (MASK(AS(i32xN, x) < 0) & 1 << (width - 1));
}

INLINE f32xN from_f16_i32xN(i32xN v) {
#if defined(__F16C__) && N >= 8
  f32xN r;
  __asm__("vcvtph2ps %1, %0" : "=v"(r) : "v"(__builtin_convertvector(v, u16xN)));
  return r;
#else
  return decode_i32xN(v, 16, 10, 0x7c00);
#endif
}

INLINE i32xN to_f16_f32xN(f32xN x) {
#if defined(__F16C__) && N >= 8
  u16xN narrow;
  i32xN r;
  __asm__("vcvtps2ph $0, %1, %0" : "=v"(narrow) : "v"(x));
  __asm__("vpmovzxwd %1, %0" : "=v"(r) : "v"(narrow));
  return r;
#else
  return encode_f32xN(x, 16, 10, 0x7c00);
#endif
}

INLINE f32xN from_f8e5m2_i32xN(i32xN v) { return from_f16_i32xN(v << 8); }

INLINE i32xN to_f8e5m2_f32xN(f32xN x) { return encode_f32xN(x, 8, 2, 0x7c); }

INLINE f32xN from_f8e4m3_i32xN(i32xN v) { return decode_i32xN(v, 8, 3, 0x7f); }

// This type has no infinity, and saturates.
INLINE i32xN to_f8e4m3_f32xN(f32xN x) { return encode_f32xN(x, 8, 3, 0x7e); }
