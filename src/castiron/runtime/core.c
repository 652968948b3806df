#include "core.h"

#include <string.h>

#ifdef _MSC_VER
#include <intrin.h>
#define FETCH_ADD(counter, step) _InterlockedExchangeAdd64(counter, step)
#else
#define FETCH_ADD(counter, step) __atomic_fetch_add(counter, step, __ATOMIC_RELAXED)
#endif

#define TRY(call) do { int end_ = (call); if (end_) return end_; } while (0)
#define WORDS(type) ((int)(sizeof(type) / sizeof(int32_t)))

enum { EXTRA_PARAMETERS = 5, CHUNKS_PER_WORKER = 8 };

static int broken(ci_run *run, const char *message, const char *detail) {
    run->message = message;
    run->detail = detail;
    return CI_BROKEN;
}

static int driven(ci_run *run, int result) {
    return result ? broken(run, "the CUDA driver reported an error: ", ci_driver_error(run->driver, result)) : CI_DONE;
}

static void busy(ci_run *run) {
    if (run->host->busy) run->host->busy(run);
}

/* Sizes. */

static int add(int64_t a, int64_t b, int64_t *sum) {
    if (b > 0 ? a > INT64_MAX - b : a < INT64_MIN - b) return 0;
    *sum = a + b;
    return 1;
}

static int multiply(int64_t a, int64_t b, int64_t *product) {
    *product = (int64_t)((uint64_t)a * (uint64_t)b);
    if (a == 0 || (a == (int32_t)a && b == (int32_t)b)) return 1;
    return a == -1 ? b != INT64_MIN : *product / a == b;
}

/* False if the result doesn't fit. */
static int calculate(int operation, int64_t a, int64_t b, int64_t *result) {
    switch (operation) {
    case CI_ADD: return add(a, b, result);
    case CI_MUL: return multiply(a, b, result);
    case CI_MIN: *result = a < b ? a : b; return 1;
    case CI_MAX: *result = a > b ? a : b; return 1;
    }
    if (b == 0 || b == -1) return multiply(a, operation == CI_DIV ? b : 0, result);
    int64_t rest = a % b, rounded_up = rest != 0 && (rest < 0) != (b < 0);
    *result = operation == CI_DIV ? a / b - rounded_up : rest + rounded_up * b;
    return 1;
}

int64_t ci_span(const ci_run *run, const ci_layout *layout) {
    int64_t span = 1, reach;
    int empty = 0, fits = 1;
    for (int dim = 0; dim < layout->rank; dim++) {
        int64_t size = run->registers[layout->extents[dim]];
        int64_t stride = run->registers[layout->extents[layout->rank + dim]];
        if (size < 0) return -1;
        empty |= size == 0;
        fits = fits && stride >= 0 && multiply(size - 1, stride, &reach) && add(span, reach, &span);
    }
    if (empty) return 0;
    return fits && multiply(span, layout->element_bytes, &span) ? span : -1;
}

/* CPU kernels. Each worker starts on its own share of the tasks, whose data the last kernel left in its cache, and then
   steals work from a few others. */

typedef struct {
    ci_function *function;
    const ci_run *run;
    int64_t tasks, workers, chunk, scratch_bytes;
    char *counters, *scratch;
    volatile int32_t status;
    int32_t site;
} cpu_launch;

static int64_t *counter(const cpu_launch *launch, int64_t worker) {
    return (int64_t *)(launch->counters + worker * CI_LINE);
}

static int64_t first_task(const cpu_launch *launch, int64_t worker) {
    int64_t rest = launch->tasks % launch->workers;
    return launch->tasks / launch->workers * worker + (worker < rest ? worker : rest);
}

static void work(int64_t first_worker, int64_t last_worker, void *closure) {
    cpu_launch *launch = closure;
    for (int64_t worker = first_worker; worker < last_worker; worker++) {
        char *scratch = launch->scratch + worker * launch->scratch_bytes;
        for (int64_t distance = 0; distance < launch->workers; distance = distance ? 2 * distance : 1) {
            int64_t share = (worker + distance) % launch->workers, stop = first_task(launch, share + 1), begin;
            while ((begin = FETCH_ADD(counter(launch, share), launch->chunk)) < stop) {
                int64_t end = begin + launch->chunk < stop ? begin + launch->chunk : stop;
                launch->function(launch->run->arguments, launch->run->sizes, begin, end, scratch, &launch->status,
                                 launch->site);
            }
        }
    }
}

static int launch_on_cpu(ci_run *run, const ci_variant *variant, const ci_kernel *kernel, int brief, int32_t site) {
    cpu_launch launch = {(ci_function *)kernel->function, run, run->registers[variant->tasks], 1, 0,
                         run->registers[variant->scratch], NULL, NULL, 0, site};
    if (launch.tasks > 1) launch.workers = run->host->threads(run);
    if (launch.workers > launch.tasks) launch.workers = launch.tasks;
    if (launch.workers > 1 || launch.scratch_bytes) {
        int64_t bytes;
        if (launch.scratch_bytes < 0 || !add(launch.scratch_bytes, CI_LINE, &bytes) ||
            !multiply(bytes, launch.workers, &bytes))
            return broken(run, "a kernel needs more memory than can be addressed", "");
        TRY(run->host->scratch(run, CI_CPU, bytes, &launch.counters));
        launch.scratch = launch.counters + launch.workers * CI_LINE;
    }
    if (!brief) busy(run);
    if (launch.workers == 1) {
        launch.function(run->arguments, run->sizes, 0, launch.tasks, launch.scratch, &launch.status, site);
    } else {
        launch.chunk = (launch.tasks - 1) / (launch.workers * CHUNKS_PER_WORKER) + 1;
        for (int64_t worker = 0; worker < launch.workers; worker++)
            *counter(&launch, worker) = first_task(&launch, worker);
        run->host->parallel_for(run, (int)launch.workers, work, &launch);
    }
    run->failure = launch.status - 1;
    return launch.status ? CI_FAILED : CI_DONE;
}

/* GPU kernels. */

/* Every parameter is eight bytes here, and NULL follows the last, so that a host can record them. */
static int launch_on_gpu(ci_run *run, const ci_variant *variant, const ci_kernel *kernel, int device, uint64_t site) {
    int64_t tasks = run->registers[variant->tasks];
    char *scratch = NULL, *no_profile = NULL;
    void *stream, **parameter = run->parameters;
    if (tasks > INT32_MAX) return broken(run, "a kernel needs more blocks than a GPU can launch", "");
    TRY(run->host->select(run, device, &stream));
    if (kernel->scratch_bytes) TRY(run->host->scratch(run, device, kernel->scratch_bytes * tasks, &scratch));
    for (int n = 0; n < variant->arguments; n++) *parameter++ = &run->arguments[n];
    for (int n = 0; n < variant->sizes; n++) *parameter++ = &run->sizes[n];
    if (variant->can_fail) {
        *parameter++ = (void *)&run->gpu_status;
        *parameter++ = &site;
    }
    *parameter++ = &scratch;
    *parameter++ = &no_profile;
    *parameter = NULL;
    busy(run); /* a launch waits when the queue is full */
    ci_kernel_node node = {kernel->function, {(unsigned)tasks, 1, 1}, {(unsigned)kernel->threads, 1, 1},
                           (unsigned)kernel->shared_bytes, run->parameters, NULL};
    if (run->recording) return run->host->record(run, variant, &node, (int)kernel->uses_pdl);
    return driven(run, run->driver->cuLaunchKernel(node.function, node.grid[0], 1, 1, node.block[0], 1, 1, node.shared_bytes,
                                                   stream, node.parameters, NULL));
}

static int take_gpu_status(ci_run *run) {
    if (!run->gpu_status || !*run->gpu_status) return CI_DONE;
    run->failure = *run->gpu_status - 1;
    *run->gpu_status = 0;
    return CI_FAILED;
}

int ci_wait(ci_run *run, int device) {
    void *stream;
    TRY(run->host->select(run, device, &stream));
    busy(run);
    int result = run->driver->cuStreamSynchronize(stream);
    if (run->marked == device) run->marked = CI_CPU;
    return take_gpu_status(run) ? result ? CI_FAILED_BEFORE : CI_FAILED : driven(run, result);
}

static int mark(ci_run *run, int device) {
    void *stream;
    if (run->is_captured) return CI_DONE;
    if (!run->event) return ci_wait(run, device);
    TRY(run->host->select(run, run->marked = device, &stream));
    return driven(run, run->driver->cuEventRecord(run->event, stream));
}

int ci_settle(ci_run *run) {
    int device = run->marked;
    if (device == CI_CPU || run->recording) return CI_DONE;
    run->marked = CI_CPU;
    busy(run);
    /* The kernels after the mark must be over before a failure is cleared, or they would find it anew. */
    return run->driver->cuEventSynchronize(run->event) || *run->gpu_status ? ci_wait(run, device) : CI_DONE;
}

/* Steps. */

/* Fills in the variant's arguments and sizes, if it may be run. */
static int choose(ci_run *run, const ci_variant *variant) {
    const int32_t *word = (const int32_t *)(variant + 1);
    for (int n = 0; n < variant->conditions; n++)
        if (run->registers[*word++] < 0) return 0;
    for (int n = 0; n < variant->arguments; n++, word += 3) {
        run->arguments[n] = ci_address(run, word[0], word[1]);
        if (word[2] && (uintptr_t)run->arguments[n] % 16) return 0;
    }
    for (int n = 0; n < variant->sizes; n++) run->sizes[n] = run->registers[*word++];
    return 1;
}

static int launch(ci_run *run, const int32_t *word, const int32_t *end) {
    int32_t device = word[0], brief = word[1], site = word[2];
    uint64_t traps = run->is_captured ? UINT32_MAX : (uint32_t)word[3];
    for (word += 4; word < end;) {
        const ci_variant *variant = (const ci_variant *)word;
        word += WORDS(ci_variant) + variant->conditions + 3 * variant->arguments + variant->sizes;
        if (!choose(run, variant)) continue;
        if (run->registers[variant->tasks] <= 0) return CI_DONE;
        if (!run->kernels[variant->kernel]) TRY(run->host->prepare(run, variant->kernel));
        const ci_kernel *kernel = run->kernels[variant->kernel];
        if (run->host->mark) run->host->mark(run, variant->kernel);
        int outcome = device == CI_CPU ? launch_on_cpu(run, variant, kernel, brief, site)
                                       : launch_on_gpu(run, variant, kernel, device, traps << 32 | (uint32_t)site);
        if (run->host->mark) run->host->mark(run, -1);
        return outcome;
    }
    return broken(run, "no variant of a kernel accepts these sizes and addresses", "");
}

static int read_back(ci_run *run, const int32_t *word, const int32_t *end) {
    int pending = CI_CPU;
    for (; word < end; word += 1 + WORDS(ci_item)) {
        const ci_item *item = (const ci_item *)(word + 1);
        int device = ci_layout_of(run, item)->device;
        const char *from = ci_address(run, item->slot, item->value);
        void *stream;
        if (device == CI_CPU) {
            memcpy(&run->registers[word[0]], from, sizeof(int64_t));
            continue;
        }
        if (pending != CI_CPU && pending != device) TRY(ci_wait(run, pending));
        TRY(run->host->select(run, pending = device, &stream));
        busy(run);
        TRY(driven(run, run->driver->cuMemcpyDtoHAsync(&run->registers[word[0]], from, sizeof(int64_t), stream)));
    }
    return pending == CI_CPU ? CI_DONE : ci_wait(run, pending);
}

static int copy(ci_run *run, char *to, const ci_item *item) {
    const ci_layout *layout = ci_layout_of(run, item);
    const char *from = ci_address(run, item->slot, item->value);
    int64_t bytes = ci_span(run, layout); /* `to` was allocated with this layout, so it is sound */
    void *stream;
    if (bytes <= 0) return CI_DONE;
    if (layout->device == CI_CPU) {
        memcpy(to, from, (size_t)bytes);
        return CI_DONE;
    }
    TRY(run->host->select(run, layout->device, &stream));
    return driven(run, run->driver->cuMemcpyDtoDAsync(to, from, (size_t)bytes, stream));
}

void ci_release(ci_run *run, ci_slot *slot) {
    if (slot->owner) run->host->release(run, slot);
    slot->owner = slot->data = NULL;
}

int ci_steps(ci_run *run, const int32_t *next) {
    int64_t *registers = run->registers;
    ci_slot *slots = run->slots;
    for (;;) {
        const int32_t operation = *next & 0xff, *field = next + 1;
        next += *next >> 8;
        switch (operation) {
        case CI_JUMP:
            if (registers[field[0]]) break;
            next = run->program->code + field[1];
            if (next < field && run->host->again) TRY(run->host->again(run));
            break;
        case CI_REQUIRE:
            run->failure = field[1];
            if (registers[field[0]] < 0) return CI_FAILED;
            break;
        case CI_ALLOCATE:
            TRY(run->host->allocate(run, &slots[field[0]], (const ci_layout *)(run->program->layouts + field[1]),
                                    field[2]));
            break;
        case CI_RELEASE: ci_release(run, &slots[field[0]]); break;
        case CI_MOVE:
            ci_release(run, &slots[field[0]]);
            slots[field[0]] = slots[field[1]];
            slots[field[1]].owner = NULL;
            break;
        case CI_COPY: TRY(copy(run, slots[field[0]].data, (const ci_item *)(field + 1))); break;
        case CI_READ: TRY(read_back(run, field, next)); break;
        case CI_LAUNCH: TRY(launch(run, field, next)); break;
        case CI_INVOKE: TRY(run->host->invoke(run, (const ci_call *)field)); break;
        case CI_PIECE: TRY(run->host->piece(run, (const ci_piece *)field)); break;
        case CI_MARK: TRY(mark(run, field[0])); break;
        case CI_SETTLE: TRY(ci_settle(run)); break;
        case CI_RETURN:
            run->returns = (const ci_item *)field;
            run->return_count = (int32_t)(next - field) / WORDS(ci_item);
            return CI_DONE;
        default:
            if (!calculate(operation, registers[field[1]], registers[field[2]], &registers[field[0]]))
                return broken(run, "a size does not fit in 64 bits", "");
        }
    }
}

int ci_execute(ci_run *run) { return take_gpu_status(run) ? CI_FAILED_BEFORE : ci_steps(run, run->program->code); }

size_t ci_frame_bytes(const ci_program *program) {
    return sizeof(int64_t) * ((size_t)program->register_count + program->widest) +
           sizeof(ci_slot) * program->slot_count + sizeof(void *) * (2 * (size_t)program->widest + EXTRA_PARAMETERS);
}

void ci_begin(ci_run *run, void *frame) {
    const ci_program *program = run->program;
    run->recording = NULL;
    run->marked = CI_CPU;
    run->registers = frame;
    run->sizes = run->registers + program->register_count;
    run->slots = (ci_slot *)(run->sizes + program->widest);
    run->arguments = (void **)(run->slots + program->slot_count);
    run->parameters = run->arguments + program->widest;
    memcpy(run->registers, program->registers, sizeof(int64_t) * program->register_count);
    memset(run->slots, 0, sizeof(ci_slot) * program->slot_count);
}

void ci_end(ci_run *run) {
    for (int n = 0; n < run->program->slot_count; n++) ci_release(run, &run->slots[n]);
}
