/* Matmuls by cuBLASLt, for an export that opted in. It is found at run time, so building needs no CUDA. */
#include <stdlib.h>
#include <string.h>

#include "library.h"

/* Name and parameters. Each returns a cublasStatus_t. */
#define FUNCTIONS(F) \
    F(Create, (void **)) F(Destroy, (void *)) \
    F(MatmulDescCreate, (void **, int, int)) F(MatmulDescDestroy, (void *)) \
    F(MatmulDescSetAttribute, (void *, int, const void *, size_t)) \
    F(MatrixLayoutCreate, (void **, int, uint64_t, uint64_t, int64_t)) F(MatrixLayoutDestroy, (void *)) \
    F(MatrixLayoutSetAttribute, (void *, int, const void *, size_t)) \
    F(MatmulPreferenceCreate, (void **)) F(MatmulPreferenceDestroy, (void *)) \
    F(MatmulPreferenceSetAttribute, (void *, int, const void *, size_t)) \
    F(MatmulAlgoGetHeuristic, (void *, void *, void *, void *, void *, void *, void *, int, void *, int *)) \
    F(Matmul, (void *, void *, const void *, const void *, void *, const void *, void *, const void *, const void *, \
               void *, void *, void *, const void *, void *, size_t, void *))

enum { FLOAT32 = 0, FLOAT64 = 1, NOT_SUPPORTED = 15 };
enum { TRANSPOSE_A = 3, EPILOGUE = 7, BIAS_POINTER = 8, ADD_BIAS = 4 };
enum { BATCH_COUNT = 5, BATCH_STRIDE = 6 };
enum { MOST_WORKSPACE = 1, REDUCTIONS = 3, ALIGNMENT_A = 5, IN_COMPUTE_TYPE = 2 };
enum { WORKSPACE = 32 << 20, KEPT = 256, CUDA_UNKNOWN = 999 };

/* The library computes D = A B + C by columns. Our matrices lie by rows, so A is the right operand and B the left. */
enum { A, B, C, D, MATRICES };
typedef struct { int64_t rows, columns, step, batch_step, is_transposed, alignment; } matrix;
typedef struct { int64_t operand_type, result_type, compute_type, batch, addend_rank; matrix matrices[MATRICES]; } problem;
typedef struct { problem problem; char *data[MATRICES], *workspace; } call; /* it has no padding, and is compared whole */

typedef struct {
    problem problem;
    void *description, *layouts[MATRICES];
    uint64_t choice[12], used; /* a cublasLtMatmulHeuristicResult_t, which starts with the algorithm */
} plan;

struct ci_blas {
#define FIELD(name, parameters) int (*name) parameters;
    FUNCTIONS(FIELD)
    void *handle;
    ci_slot workspace;
    int status; /* of the call that failed */
    uint64_t clock;
    plan plans[KEPT];
};

static void forget(ci_blas *blas, plan *old) {
    if (old->description) blas->MatmulDescDestroy(old->description);
    for (int n = 0; n < MATRICES; n++)
        if (old->layouts[n]) blas->MatrixLayoutDestroy(old->layouts[n]);
    memset(old, 0, sizeof *old);
}

int32_t ci_open_blas(castiron_session *session) {
#ifdef _WIN32
    static const char *const names[] = {"cublasLt64_13.dll", "cublasLt64_12.dll"};
#else
    static const char *const names[] = {"libcublasLt.so.13", "libcublasLt.so.12"};
#endif
    void *library = ci_open_library(names, 2), *found;
    if (!library) return ci_fail(CASTIRON_UNSUPPORTED, "this model was exported to use cuBLASLt, and neither %s nor %s was found", names[0], names[1]);
    ci_blas *blas = session->blas = calloc(1, sizeof *blas);
    if (!blas) return ci_no_memory();
#define FIND(name, parameters) \
    if (!(found = ci_find_symbol(library, "cublasLt" #name))) return ci_fail(CASTIRON_UNSUPPORTED, "cuBLASLt has no cublasLt" #name); \
    memcpy(&blas->name, &found, sizeof found);
    FUNCTIONS(FIND)
    int status = blas->Create(&blas->handle);
    if (status) return blas->handle = NULL, ci_fail(CASTIRON_DEVICE_ERROR, "cuBLASLt could not start: its status is %d", status);
    return ci_new_block(session->model, WORKSPACE, &blas->workspace);
}

void ci_close_blas(castiron_session *session) {
    ci_blas *blas = session->blas;
    if (!blas) return;
    for (plan *old = blas->plans; old < blas->plans + KEPT; old++) forget(blas, old);
    if (blas->handle) blas->Destroy(blas->handle);
    ci_drop_block(session->model, &blas->workspace);
    free(blas);
}

#define SET(function, object, attribute, type, value) do { \
        type value_ = (type)(value); \
        CI_TRY(blas->function##SetAttribute(object, attribute, &value_, sizeof value_)); \
    } while (0)

static int make_plan(ci_blas *blas, const call *c, plan *made, void *preference) {
    const problem *p = &c->problem;
    int count = 0;
    CI_TRY(blas->MatmulDescCreate(&made->description, (int)p->compute_type, p->result_type == FLOAT64 ? FLOAT64 : FLOAT32));
    for (int n = 0; n < MATRICES; n++) {
        const matrix *m = &p->matrices[n];
        CI_TRY(blas->MatrixLayoutCreate(&made->layouts[n], (int)(n < C ? p->operand_type : p->result_type), m->rows, m->columns, m->step));
        if (p->batch > 1) {
            SET(MatrixLayout, made->layouts[n], BATCH_COUNT, int32_t, p->batch);
            SET(MatrixLayout, made->layouts[n], BATCH_STRIDE, int64_t, m->batch_step);
        }
        if (n < C) SET(MatmulDesc, made->description, TRANSPOSE_A + n, int32_t, m->is_transposed);
        SET(MatmulPreference, preference, ALIGNMENT_A + n, uint32_t, m->alignment);
    }
    if (p->addend_rank == 1) {
        SET(MatmulDesc, made->description, EPILOGUE, uint32_t, ADD_BIAS);
        SET(MatmulDesc, made->description, BIAS_POINTER, void *, c->data[C]);
    }
    SET(MatmulPreference, preference, MOST_WORKSPACE, uint64_t, WORKSPACE);
    SET(MatmulPreference, preference, REDUCTIONS, uint32_t, IN_COMPUTE_TYPE); /* parts of a sum are never rounded */
    CI_TRY(blas->MatmulAlgoGetHeuristic(blas->handle, made->description, made->layouts[A], made->layouts[B], made->layouts[C],
                                        made->layouts[D], preference, 1, made->choice, &count));
    return count ? 0 : NOT_SUPPORTED;
}

static int find_plan(ci_blas *blas, const call *c, plan **found) {
    plan *oldest = blas->plans;
    void *preference;
    for (plan *p = blas->plans; p < blas->plans + KEPT; p++) {
        if (p->used && !memcmp(&p->problem, &c->problem, sizeof p->problem)) return *found = p, 0;
        if (p->used < oldest->used) oldest = p;
    }
    forget(blas, *found = oldest);
    CI_TRY(blas->MatmulPreferenceCreate(&preference));
    int status = make_plan(blas, c, oldest, preference);
    blas->MatmulPreferenceDestroy(preference);
    if (status) forget(blas, oldest);
    else oldest->problem = c->problem;
    return status;
}

static int multiply(ci_blas *blas, const call *c, void *stream) {
    static const float singles[] = {0, 1};
    static const double doubles[] = {0, 1};
    const int is_double = c->problem.result_type == FLOAT64, adds = c->problem.addend_rank == 2;
    const void *alpha = is_double ? (const void *)&doubles[1] : &singles[1];
    const void *beta = is_double ? (const void *)&doubles[adds] : &singles[adds];
    plan *p;
    CI_TRY(find_plan(blas, c, &p));
    p->used = ++blas->clock;
    if (c->problem.addend_rank == 1) SET(MatmulDesc, p->description, BIAS_POINTER, void *, c->data[C]);
    return blas->Matmul(blas->handle, p->description, alpha, c->data[A], p->layouts[A], c->data[B], p->layouts[B], beta,
                        c->data[adds ? C : D], p->layouts[C], c->data[D], p->layouts[D], p->choice, c->workspace, WORKSPACE, stream);
}

/* A ci_action, so that a CUDA graph can hold it. */
static int act(void *closure, const void *words, void *stream) {
    ci_blas *blas = closure;
    call c;
    memcpy(&c, words, sizeof c);
    return (blas->status = multiply(blas, &c, stream)) ? CUDA_UNKNOWN : 0;
}

static int64_t alignment(const char *data) {
    uintptr_t bits = (uintptr_t)data | 256;
    return (int64_t)(bits & (~bits + 1));
}

/* The export has made sure that one of the last two dimensions runs along memory. */
static matrix matrix_of(const ci_run *run, const ci_item *item) {
    const ci_layout *layout = ci_layout_of(run, item);
    const int32_t *size = layout->extents + layout->rank, *stride = size + layout->rank;
    int64_t rows = run->registers[size[-2]], columns = run->registers[size[-1]];
    int64_t down = run->registers[stride[-2]], across = run->registers[stride[-1]];
    matrix m = {columns, rows, rows == 1 ? columns : down, layout->rank == 3 ? run->registers[stride[-3]] : 0, 0,
                alignment(ci_address(run, item->slot, item->value))};
    if (across != 1 && columns != 1) m.rows = rows, m.columns = columns, m.step = across, m.is_transposed = 1;
    return m;
}

int32_t ci_run_matmul(castiron_session *session, const ci_call *invoked) {
    ci_run *run = &session->run;
    const ci_matmul *types = &((const ci_routine *)run->program)->matmuls[invoked->function];
    const ci_item *items = (const ci_item *)(invoked + 1);
    const int32_t slot = *(const int32_t *)(items + invoked->items);
    const ci_layout *left = ci_layout_of(run, &items[0]), *right = ci_layout_of(run, &items[1]);
    const int64_t rows = run->registers[left->extents[left->rank - 2]], columns = run->registers[right->extents[right->rank - 1]];
    call c = {{types->operand_type, types->result_type, types->compute_type, left->rank == 3 ? run->registers[left->extents[0]] : 1}};
    problem *p = &c.problem;
    if (slot < 0) return CASTIRON_OK;
    if (p->batch > INT32_MAX || (double)p->batch * (double)rows * (double)columns > 1e17) return ci_no_memory();
    CI_TRY(ci_borrow(session, CI_TENSOR, (size_t)(p->batch * rows * columns * types->result_bytes), &run->slots[slot]));
    if (!p->batch || !rows || !columns) return CASTIRON_OK;

    for (int n = 0; n < invoked->items; n++) c.data[n < C ? B - n : C] = ci_address(run, items[n].slot, items[n].value);
    c.data[D] = run->slots[slot].data;
    c.workspace = session->blas->workspace.data;
    p->addend_rank = invoked->items > 2 ? ci_layout_of(run, &items[2])->rank : 0;
    matrix result = {columns, rows, columns, rows * columns, 0, alignment(c.data[C])}; /* a bias counts as a part of it */
    p->matrices[A] = matrix_of(run, &items[1]);
    p->matrices[B] = matrix_of(run, &items[0]);
    p->matrices[C] = p->addend_rank == 2 ? matrix_of(run, &items[2]) : result;
    p->matrices[D] = result;
    if (session->recorder) return ci_check_cuda(session->model, ci_record_action(session->recorder, act, session->blas, &c, sizeof c));
    if (!act(session->blas, &c, session->stream)) return CASTIRON_OK;
    return ci_fail(CASTIRON_DEVICE_ERROR, "cuBLASLt reported the status %d for a matmul of %lld rows and %lld columns",
                   session->blas->status, (long long)rows, (long long)columns);
}
