/* The mock driver, held to what a real one is allowed to do. It aborts if a library relies on more. */
#define cuCtxSynchronize lenient_wait
#define cuMemFree_v2 lenient_free
#define cuMemcpyHtoDAsync_v2 lenient_upload
#define cuStreamEndCapture lenient_end
#include "../helpers/mock_driver.c"
#undef cuCtxSynchronize
#undef cuMemFree_v2
#undef cuMemcpyHtoDAsync_v2
#undef cuStreamEndCapture

#include <assert.h>

int mock_context_waits; /* each would fail, and spoil the capture, if any other thread were capturing */
int mock_spoils_captures;

int cuCtxSynchronize(void) { return mock_context_waits++, lenient_wait(); }

int cuMemFree_v2(void *memory) {
    assert(!queued); /* freeing need not wait for kernels */
    return lenient_free(memory);
}

int cuMemcpyHtoDAsync_v2(void *to, void *from, size_t bytes, void *stream) {
    static void *last;
    static int waits;
    assert(from != last || waits != mock_waits); /* the source may be read at any time until the next wait */
    last = from;
    waits = mock_waits;
    return lenient_upload(to, from, bytes, stream);
}

int cuStreamEndCapture(void *stream, graph **captured) {
    spoiled |= mock_spoils_captures;
    return lenient_end(stream, captured);
}
