/* A stand-in for cuBLASLt that multiplies float32 matrices, and prints a line for each matmul. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { TRANSPOSE_A = 3, TRANSPOSE_B, EPILOGUE = 7, BIAS, BATCH_COUNT = 5, BATCH_STRIDE, INVALID = 7 };
typedef struct { int64_t attributes[9], rows, columns, step; } object;

int cuCtxSynchronize(void);

static int create(object **made) { return !(*made = calloc(1, sizeof **made)); }
#define OBJECT(kind) \
    int cublasLt##kind##Destroy(object *old) { return free(old), 0; } \
    int cublasLt##kind##SetAttribute(object *o, int which, const void *value, size_t bytes) { \
        return !memcpy(&o->attributes[which], value, bytes); \
    }
OBJECT() OBJECT(MatmulDesc) OBJECT(MatrixLayout) OBJECT(MatmulPreference)
int cublasLtCreate(object **made) { return create(made); }
int cublasLtMatmulDescCreate(object **made, int compute, int scale) { return compute != 68 || scale || create(made); }
int cublasLtMatmulPreferenceCreate(object **made) { return create(made); }

int cublasLtMatrixLayoutCreate(object **made, int type, uint64_t rows, uint64_t columns, int64_t step) {
    if (type || step < (int64_t)rows || create(made)) return INVALID;
    **made = (object){{[BATCH_COUNT] = 1}, rows, columns, step};
    return 0;
}

int cublasLtMatmulAlgoGetHeuristic(void *handle, object *how, object *a, object *b, object *c, object *d, object *preference,
                                   int wanted, void *results, int *count) {
    return *count = 1, 0;
}

static float *at(float *data, const object *layout, int64_t batch, int64_t row, int64_t column, int64_t is_transposed) {
    return data + batch * layout->attributes[BATCH_STRIDE] + (is_transposed ? column + row * layout->step : row + column * layout->step);
}

int cublasLtMatmul(void *handle, object *how, float *alpha, float *a, object *of_a, float *b, object *of_b, float *beta, float *c,
                   object *of_c, float *d, object *of_d, void *algorithm, void *workspace, size_t bytes, void *stream) {
    int64_t turn_a = how->attributes[TRANSPOSE_A], turn_b = how->attributes[TRANSPOSE_B], depth = turn_a ? of_a->rows : of_a->columns;
    const float *bias = how->attributes[EPILOGUE] ? (float *)how->attributes[BIAS] : NULL;
    if (depth != (turn_b ? of_b->columns : of_b->rows) || cuCtxSynchronize()) return INVALID;
    for (int64_t batch = 0; batch < of_d->attributes[BATCH_COUNT]; batch++)
        for (int64_t row = 0; row < of_d->rows; row++)
            for (int64_t column = 0; column < of_d->columns; column++) {
                double sum = 0;
                for (int64_t k = 0; k < depth; k++) sum += *at(a, of_a, batch, row, k, turn_a) * *at(b, of_b, batch, k, column, turn_b);
                *at(d, of_d, batch, row, column, 0) = *alpha * sum + (*beta ? *at(c, of_c, batch, row, column, 0) : 0) + (bias ? bias[row] : 0);
            }
    return puts("matmul") < 0;
}
