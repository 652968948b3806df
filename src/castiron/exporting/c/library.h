/* The inside of an exported library: the runtime's host when there is no PyTorch. */
#ifndef CASTIRON_LIBRARY_H
#define CASTIRON_LIBRARY_H

#include "castiron.h"
#include "core.h"
#include "system.h"

/* What tables.c says of the model. */

/* A tensor that persists between runs: a weight, the initial value of some state, or a constant. */
enum { CI_FROM_FILE = -1, CI_ZEROS = -2 };
typedef struct {
    const char *const *names; /* in state_dict, ending in NULL; tied weights have several, and a constant none */
    const int64_t *shape;
    int32_t dtype, rank, is_state;
    uint32_t checksum;
    int64_t bytes, place; /* in ci_data, or one of the two above */
} ci_weight;

typedef struct { int32_t code; const char *message; } ci_failure;

/* The types of a matmul that cuBLASLt computes, in its own numbers. */
typedef struct { int32_t operand_type, result_type, compute_type, result_bytes; } ci_matmul;

typedef struct {
    ci_program program;
    const ci_matmul *matmuls; /* by call */
    /* For each argument, n for held tensor n or ~n for input n. The weights are held first, then what is prepared. */
    const int32_t *sources;
    int32_t first_kernel; /* in its build's list */
    int32_t first_result; /* where the returns of a program that prepares weights are held */
} ci_routine;

typedef struct {
    ci_kernel kernel;   /* a GPU's has no function yet */
    const char *symbol; /* in the image at `place` in ci_data */
    int64_t place;
} ci_code;

/* The model, compiled for one architecture. */
typedef struct {
    const char *arch;
    uint32_t features[CI_FEATURE_WORDS];
    int32_t lowest_gpu, highest_gpu; /* such as 90 */
    const ci_code *codes;
    const int32_t *kernels;     /* the code of each routine's kernels in turn */
    const ci_routine *routines; /* one for each entry, then those that prepare weights */
    const ci_failure *failures;
    int32_t code_count, kernel_count, routine_count, held_count, uses_cublaslt;
} ci_build;

typedef struct {
    castiron_description description;
    const char *weights_file; /* NULL if they are embedded */
    const ci_weight *weights;
    const ci_build *builds; /* the best first */
    int32_t weight_count, build_count;
} ci_tables;

extern const ci_tables ci_library;
extern const unsigned char ci_data[];
#ifndef CI_ON_GPU
#error "CI_ON_GPU must be defined as 0 or 1"
#endif

/* Run-time state. */

enum { CI_TENSOR, CI_WORKSPACE, CI_SCRATCH, CI_UPLOAD };
typedef struct ci_block {
    struct ci_block *next;
    char *data;
    size_t bytes;
    int32_t kind, users;
} ci_block;

typedef struct {
    ci_atomic users;
    ci_slot held[]; /* each owner is a ci_block, or NULL for memory in ci_data */
} ci_weights;

typedef struct ci_pool ci_pool;
typedef struct ci_recorder ci_recorder;
typedef struct ci_blas ci_blas;

struct castiron_model {
    ci_atomic users; /* its creator and its sessions */
    const ci_build *build;
    ci_kernel *codes;
    const ci_kernel **kernels;
    ci_mutex lock; /* for `weights` */
    ci_weights *weights;
    ci_pool *pool;
    int threads, device;
    ci_driver driver;
    void *context, **modules;
};

struct castiron_session {
    ci_run run;
    castiron_model *model;
    ci_atomic busy;
    int is_async, is_preparing;
    ci_weights *queued; /* those of its last run, for as long as that may be unfinished */
    int32_t error; /* why it stopped a run */
    void *frame, *stream;
    ci_block *blocks; /* they only grow, so a second run at one size allocates nothing */
    ci_slot scratch;
    ci_slot *state;              /* by weight */
    ci_slot *inputs, *outputs;   /* by port */
    int64_t *numbers;            /* by output: the memory of those that are numbers */
    int32_t output_count;        /* of the last run */
    int32_t (*should_stop)(void *);
    void *closure;
    double asked; /* when `should_stop` last was */
    ci_recorder *recorder;
    ci_blas *blas;
};

#define CI_TRY(call) do { int32_t error_ = (call); if (error_) return error_; } while (0)

/* The files, from the lowest layer up: each calls only those listed before it. Functions that give an int32_t give a
   CASTIRON_ code, having set the message. */

/* errors.c */
int32_t ci_fail(int32_t code, const char *format, ...);
int32_t ci_no_memory(void);
int32_t ci_check_cuda(const castiron_model *, int result); /* from a CUresult */
const char *ci_last_error(void);

/* pool.c */
ci_pool *ci_new_pool(int threads);
void ci_free_pool(ci_pool *);
void ci_parallel_for(ci_pool *, int workers, void (*work)(int64_t, int64_t, void *), void *closure);

/* cuda_graphs.c. A recorder stands in for both the driver and the stream. ci_flush gives a CUresult. */
ci_recorder *ci_new_recorder(const ci_driver *, void *const *stream, const ci_driver **stand_in);
void ci_free_recorder(ci_recorder *);
int ci_flush(ci_recorder *);
/* Logs work that a function queues, and that depends on nothing but `words`. Both give a CUresult. */
typedef int ci_action(void *closure, const void *words, void *stream);
int ci_record_action(ci_recorder *, ci_action *, void *closure, const void *words, size_t bytes);

/* inputs.c */
int32_t ci_check_inputs(const castiron_model *, const castiron_entry *, const castiron_tensor *);
int32_t ci_check_sharing(const castiron_entry *, const castiron_tensor *);
int ci_overlap(const castiron_tensor *, const void *data, size_t bytes);

/* memory.c. Everything that touches the device happens between ci_enter and ci_leave. */
int32_t ci_enter(castiron_model *);
void ci_leave(castiron_model *);
/* Reallocates a block and discards its contents, which no queued work may still use. 0 bytes only frees it. */
int32_t ci_grow(castiron_model *, ci_block *, size_t bytes);
int32_t ci_new_block(castiron_model *, size_t bytes, ci_slot *);
ci_slot ci_share_block(ci_slot); /* adds a user */
void ci_drop_block(castiron_model *, ci_slot *);
int32_t ci_copy(castiron_model *, void *to, int32_t to_memory, const void *from, int32_t from_memory, size_t bytes, void *stream);
ci_weights *ci_take_weights(castiron_model *);
void ci_drop_weights(castiron_model *, ci_weights *);
int32_t ci_borrow(castiron_session *, int kind, size_t bytes, ci_slot *);
void ci_give_back(castiron_session *, ci_slot *);

/* cublaslt.c */
int32_t ci_open_blas(castiron_session *);
void ci_close_blas(castiron_session *);
int32_t ci_run_matmul(castiron_session *, const ci_call *);

/* host.c */
extern const ci_host ci_library_host;
void ci_start(castiron_session *, const ci_routine *);
int32_t ci_outcome(castiron_session *, int end);
int32_t ci_synchronize(castiron_session *);
void ci_set_queued(castiron_session *, ci_weights *); /* takes over one use of them */

/* session.c */
int32_t ci_new_session(castiron_model *, uint32_t flags, castiron_session **);
void ci_free_session(castiron_session *);
int32_t ci_reset_state(castiron_session *); /* as ci_reset, for a caller that has the session to itself */
int32_t ci_reset(castiron_session *);
int32_t ci_run_entry(castiron_session *, int32_t entry, const castiron_tensor *inputs, int32_t input_count,
                     castiron_tensor *outputs, int32_t output_count, void *stream);
int32_t ci_set_interrupt(castiron_session *, int32_t (*should_stop)(void *), void *closure);
int32_t ci_finish(castiron_session *);
int32_t ci_copy_output(castiron_session *, const castiron_tensor *, void *to, size_t capacity, int32_t memory);

/* weights.c */
int32_t ci_read_weights(castiron_model *, const char *path, int exported, ci_weights **);
int32_t ci_swap_weights(castiron_model *, const char *path);

/* model.c */
int32_t ci_create(const castiron_options *, castiron_model **);
void ci_destroy(castiron_model *);
int32_t ci_open_session(castiron_model *, uint32_t flags, castiron_session **);
void ci_close_session(castiron_session *);

#endif
