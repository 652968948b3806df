// Intel's AMX. A kernel that uses it starts by shaping all eight tiles as 16 rows of 64 bytes.
INLINE void start_tiles_i32x1(void) {
  static const struct { u8 palette[16]; u16 bytes[16]; u8 rows[16]; } shapes = {
      {1}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  __asm__ volatile("ldtilecfg %0" : : "m"(shapes));
}

// Or else the system saves the tiles at every switch of threads.
INLINE void stop_tiles_i32x1(void) { __asm__ volatile("tilerelease"); }

#define TILE(how, tile, p, pitch) __asm__ volatile(how " (%0,%1,4), %%tmm" #tile : : "r"(p), "r"(pitch) : "memory")
INLINE void multiply_tiles_TxN(T *sums, i64 sums_pitch, const i32 *left, i64 left_pitch, const i32 *right,
                               i64 right_pitch, i64 size_k, int columns, int adds) {
#define SUMS(DO) DO(0, 0, 0); DO(2, 16, 0); if (columns > 16) { DO(1, 0, 16); DO(3, 16, 16); }
#define AT(row, column) sums + row * sums_pitch + column
#define LOAD(tile, row, column) TILE("tileloadd", tile, AT(row, column), sums_pitch)
#define ZERO(tile, row, column) __asm__ volatile("tilezero %tmm" #tile)
#define STORE(tile, row, column) \
  __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,4)" : : "r"(AT(row, column)), "r"(sums_pitch) : "memory")
#define DOT(tiles) if ((T)0.5) __asm__ volatile("tdpbf16ps " tiles); else __asm__ volatile("tdpbssd " tiles)
  if (adds) { SUMS(LOAD); } else { SUMS(ZERO); }
  for (i64 k = 0; k < size_k; k += 16) {
    // The right operand streams by, and must not push the left one out of the first cache.
    TILE("tileloadd", 4, left + k, left_pitch);
    TILE("tileloaddt1", 6, right + k * right_pitch, right_pitch);
    DOT("%tmm6, %tmm4, %tmm0");
    TILE("tileloadd", 5, left + 16 * left_pitch + k, left_pitch);
    DOT("%tmm6, %tmm5, %tmm2");
    if (columns == 16) continue;
    TILE("tileloaddt1", 7, right + k * right_pitch + 16, right_pitch);
    DOT("%tmm7, %tmm4, %tmm1");
    DOT("%tmm7, %tmm5, %tmm3");
  }
  SUMS(STORE);
}
