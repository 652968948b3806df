// Reads and writes. None needs alignment, and none touches memory in a lane whose mask is false.

INLINE RxN load_TxN(const T *p) {
  typedef TxN loose __attribute__((aligned(1)));
#if SIZE >= 4
  return *(const loose *)p;
#elif defined(__AVX2__) && N >= 4
  RxN r;
  __asm__("vpmov{x}d %1, %0" : "=v"(r) : "m"(*(const loose *)p));
  return r;
#elif SIZE == 1
  return __builtin_convertvector(__builtin_convertvector(*(const loose *)p, i16xN), RxN);
#else
  return __builtin_convertvector(*(const loose *)p, RxN);
#endif
}

INLINE void store_TxN(T *p, RxN v) {
  typedef TxN loose __attribute__((aligned(1)));
#if SIZE == 1
  *(loose *)p = __builtin_convertvector(__builtin_convertvector(v, i16xN), TxN);
#else
  *(loose *)p = __builtin_convertvector(v, TxN);
#endif
}

// Bypasses the caches where it can. The kernel ends with a fence.
INLINE void stream_TxN(T *p, RxN v) {
#if defined(__AVX__) && SIZE >= 4 && BYTES >= 16
  if (__builtin_expect((u64)p % BYTES == 0, 1)) {
    __asm__("vmovntps %1, %0" : "=m"(*(RxN *)p) : "v"(v));
    return;
  }
#endif
  store_TxN(p, v);
}

INLINE void fence_i32x1(void) {
#ifdef __AVX__
  __asm__ volatile("sfence" ::: "memory");
#endif
}

INLINE RxN load_reversed_TxN(const T *p) {
  RxN v = load_TxN(p - (N - 1));
  return SHUFFLE(MxN, v, v, EACH(N - 1 - i));
}

// The second load ends on the last element that is wanted.
INLINE RxN load_alternate_TxN(const T *p) {
  return SHUFFLE(MxN, load_TxN(p), load_TxN(p + N - 1), EACH(2 * i + (2 * i >= N)));
}

// Separate loads are as fast as a gather instruction on Intel's CPUs, and faster on AMD's.
INLINE RxN gather_TxN(const T *p, const i64 *at) { return (RxN){EACH(p[at[i]])}; }

// One address or the other, with no branch to mispredict.
INLINE T *either_Tx1(i64 mask, const T *then, const T *otherwise) {
  return (T *)((u64)otherwise + (((u64)then - (u64)otherwise) & mask));
}

INLINE RxN gather_masked_TxN(const T *p, const i64 *at, MxN m) {
  static const T zero = 0;
  if (all_MxN(m)) return gather_TxN(p, at);
  return (RxN){EACH(*either_Tx1(m[i], p + at[i], &zero))};
}

INLINE RxN load_masked_TxN(const T *p, MxN m) {
  typedef struct { T lanes[N]; } span;
  RxN r = {0};
#if defined(__AVX512F__) && BYTES >= 16 && SIZE >= 4
  __asm__("vmovu{p} %1, %0%{%2%}%{z%}" : "=v"(r) : "m"(*(const span *)p), "Yk"(bits_MxN(m)));
#elif defined(__AVX512F__) && BYTES >= 16
  __asm__("vpmov{x}d %1, %0%{%2%}%{z%}" : "=v"(r) : "m"(*(const span *)p), "Yk"(bits_MxN(m)));
#elif defined(__AVX__) && BYTES >= 16 && SIZE >= 4
  __asm__("vmaskmov{p} %1, %2, %0" : "=x"(r) : "m"(*(const span *)p), "x"(m));
#else
  u32 bits = bits_MxN(m);
  if (bits == (1u << N) - 1) return load_TxN(p);
  for (; bits; bits &= bits - 1) r[__builtin_ctz(bits)] = p[__builtin_ctz(bits)];
#endif
  return r;
}

// Before AVX-512 a masked store is slow on AMD's CPUs, so a full mask avoids it.
INLINE void store_masked_TxN(T *p, RxN v, MxN m) {
  typedef struct { T lanes[N]; } span;
  u32 bits = bits_MxN(m);
#if defined(__AVX512F__) && BYTES >= 16 && SIZE >= 4
  __asm__("vmovu{p} %1, %0%{%2%}" : "+m"(*(span *)p) : "v"(v), "Yk"(bits));
#else
  if (bits == (1u << N) - 1) store_TxN(p, v);
#if defined(__AVX__) && BYTES >= 16 && SIZE >= 4
  else if (bits) __asm__("vmaskmov{p} %1, %2, %0" : "+m"(*(span *)p) : "x"(v), "x"(m));
#else
  else for (; bits; bits &= bits - 1) p[__builtin_ctz(bits)] = v[__builtin_ctz(bits)];
#endif
#endif
}
