/* @SIGNATURE@ */
#ifndef CASTIRON_MODEL_@NAME@
#define CASTIRON_MODEL_@NAME@

@TYPES@
#ifdef __cplusplus
extern "C" {
#endif

#ifndef CASTIRON_API
#define CASTIRON_API
#endif

/* The entry points, with their inputs and outputs. It needs no model, and never fails. */
CASTIRON_API const castiron_description *model_describe(void);

/* The message of the last error on this thread, in UTF-8. */
CASTIRON_API const char *model_last_error(void);

/* Picks the kernels for this machine, and reads and verifies the exported weights. `options` may be NULL. */
CASTIRON_API int32_t model_create(const castiron_options *options, castiron_model **model);

/* The model's memory is freed once its sessions are closed too. */
CASTIRON_API void model_destroy(castiron_model *model);

/* The architecture of the kernels that were picked, such as "x86-64-v3" or "sm_90". */
CASTIRON_API const char *model_arch(const castiron_model *model);

/* Takes the weights from any safetensors file with the right names, dtypes and shapes. Runs that have begun finish
   with the old ones. After an error the old ones stay. A session's state takes the file's when it is reset. */
CASTIRON_API int32_t model_swap_weights(castiron_model *model, const char *path);

/* `flags` is 0, or any of CASTIRON_ASYNC and CASTIRON_CUDA_GRAPHS. */
CASTIRON_API int32_t model_open_session(castiron_model *model, uint32_t flags, castiron_session **session);
CASTIRON_API void model_close_session(castiron_session *session);

/* Puts the session's mutable state, such as a KV cache, back as it was at first. */
CASTIRON_API int32_t model_reset(castiron_session *session);

/* Runs an entry point, and fills in `outputs`. Their memory is the session's, on the model's device. It is good
   until the session's next run, to which it may be an input. A CUDA model takes inputs in either kind of memory,
   and works on `stream`, a CUstream or cudaStream_t. NULL is the default stream, and a CPU model ignores it.
   Reset, wait and copy use the stream of the last run. A run on a new stream waits for the last to finish. */
CASTIRON_API int32_t model_run(castiron_session *session, int32_t entry, const castiron_tensor *inputs,
                               int32_t input_count, castiron_tensor *outputs, int32_t output_count, void *stream);

/* While a run is in one of the model's loops, its thread calls `should_stop(closure)` up to 100 times a second. An
   answer other than 0 ends the run with CASTIRON_INTERRUPTED. NULL, as at first, never stops one. */
CASTIRON_API int32_t model_set_interrupt(castiron_session *session, int32_t (*should_stop)(void *), void *closure);

/* Waits for the session's last run. Only a CASTIRON_ASYNC session needs this. Until then, that run's inputs must
   stay as they are, in CPU memory too. */
CASTIRON_API int32_t model_wait(castiron_session *session);

/* Copies an output into `capacity` bytes of the caller's `memory`, and waits for the copy. */
CASTIRON_API int32_t model_copy(castiron_session *session, const castiron_tensor *output, void *to, size_t capacity,
                                int32_t memory);

#ifdef __cplusplus
}
#endif
#endif
