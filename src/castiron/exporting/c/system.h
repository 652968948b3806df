/* All that differs between Linux and Windows, and between C compilers. */
#ifndef CASTIRON_SYSTEM_H
#define CASTIRON_SYSTEM_H

#include <stdint.h>
#include <stdio.h>

#ifdef _WIN32
typedef void *ci_mutex, *ci_condition, *ci_thread;
#else
#include <pthread.h>
typedef pthread_mutex_t ci_mutex;
typedef pthread_cond_t ci_condition;
typedef pthread_t ci_thread;
#endif

/* These are sequentially consistent. ci_add gives the new value, and ci_change whether it found `from`. */
typedef volatile long ci_atomic;
#ifdef _MSC_VER
#include <intrin.h>
#define CI_THREAD_LOCAL __declspec(thread)
#define ci_load(atomic) _InterlockedOr(atomic, 0)
#define ci_store(atomic, value) _InterlockedExchange(atomic, value)
#define ci_add(atomic, step) (_InterlockedExchangeAdd(atomic, step) + (step))
#define ci_change(atomic, from, to) (_InterlockedCompareExchange(atomic, to, from) == (from))
#else
#define CI_THREAD_LOCAL __thread
#define ci_load(atomic) __atomic_load_n(atomic, __ATOMIC_SEQ_CST)
#define ci_store(atomic, value) __atomic_store_n(atomic, value, __ATOMIC_SEQ_CST)
#define ci_add(atomic, step) __atomic_add_fetch(atomic, step, __ATOMIC_SEQ_CST)
#define ci_change(atomic, from, to) __sync_bool_compare_and_swap(atomic, from, to)
#endif

void ci_init_mutex(ci_mutex *), ci_lock(ci_mutex *), ci_unlock(ci_mutex *);
void ci_init_condition(ci_condition *), ci_sleep(ci_condition *, ci_mutex *), ci_wake_all(ci_condition *);
/* The closure's first member is the `void (*)(void *)` to call with it. False if the system has no thread to give. */
int ci_start_thread(ci_thread *, int number, void *closure);
void ci_join_thread(ci_thread), ci_pause(void), ci_yield(void);
long ci_process(void);
int ci_cores(void);
double ci_seconds(void);

/* Starts on a cache line. A large block goes back to the system as soon as it is freed. */
void *ci_allocate(size_t bytes);
void ci_free(void *memory, size_t bytes);
/* Gives back the whole pages of a constant in the library. They are read from its file again if they are needed. */
void ci_release_pages(const void *constant, size_t bytes);

/* Paths are UTF-8. ci_beside gives that of a file in the library's own folder, to be freed, or NULL. */
FILE *ci_open_file(const char *path, const char *mode);
char *ci_beside(const char *name);
int ci_seek(FILE *, int64_t offset);
int64_t ci_file_size(FILE *);

/* The first of these that the process has loaded, or else that can be loaded, or NULL. It is never unloaded. */
void *ci_open_library(const char *const *names, int count);
void *ci_find_symbol(void *library, const char *name);

/* Bits that must be set in x86's CPUID 1 ECX, 7 EBX, 7 ECX, 7.1 EAX and 80000001 ECX, in XCR0, and in CPUID 7 EDX. */
enum { CI_FEATURE_WORDS = 7 };
int ci_cpu_has(const uint32_t *features);

#endif
