#define _GNU_SOURCE
#define _CRT_SECURE_NO_WARNINGS
#include "system.h"

#include <stdlib.h>
#include <string.h>
#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

#if defined(__x86_64__) || defined(_M_X64)
#ifdef _MSC_VER
static void cpuid(unsigned leaf, unsigned part, unsigned *words) { __cpuidex((int *)words, (int)leaf, (int)part); }
static unsigned saved_registers(void) { return (unsigned)_xgetbv(0); }
void ci_pause(void) { _mm_pause(); }
#else
static void cpuid(unsigned leaf, unsigned part, unsigned *words) {
    __asm__ volatile("cpuid" : "=a"(words[0]), "=b"(words[1]), "=c"(words[2]), "=d"(words[3]) : "a"(leaf), "c"(part));
}
static unsigned saved_registers(void) {
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}
void ci_pause(void) { __asm__ volatile("pause"); }
#endif

int ci_cpu_has(const uint32_t *features) {
    unsigned top[4], basic[4], more[4] = {0}, latest[4] = {0}, extended[4];
    cpuid(0, 0, top);
    cpuid(1, 0, basic);
    cpuid(0x80000001, 0, extended);
    if (top[0] >= 7) cpuid(7, 0, more);
    if (more[0] >= 1) cpuid(7, 1, latest);
    unsigned has[CI_FEATURE_WORDS] = {basic[2], more[1], more[2], latest[0], extended[2],
                                      basic[2] >> 27 & 1 ? saved_registers() : 0, more[3]};
    for (int n = 0; n < CI_FEATURE_WORDS; n++)
        if (features[n] & ~has[n]) return 0;
#ifdef __linux__ /* it kills a process that uses AMX without asking */
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    if (features[5] >> TILE_DATA & 1) return !syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA);
#endif
    return 1;
}
#else
int ci_cpu_has(const uint32_t *features) { return features != NULL; }
void ci_pause(void) { __asm__ volatile("isb"); }
#endif

static char *sibling(const char *path, const char *name, int separator) {
    const char *last = strrchr(path, separator);
    size_t folder = last ? (size_t)(last - path) + 1 : 0;
    char *joined = malloc(folder + strlen(name) + 1);
    if (joined) strcpy((char *)memcpy(joined, path, folder) + folder, name);
    return joined;
}

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <malloc.h>
#include <windows.h>

enum { LONGEST_PATH = 32768 };

void ci_init_mutex(ci_mutex *mutex) { InitializeSRWLock((SRWLOCK *)mutex); }
void ci_lock(ci_mutex *mutex) { AcquireSRWLockExclusive((SRWLOCK *)mutex); }
void ci_unlock(ci_mutex *mutex) { ReleaseSRWLockExclusive((SRWLOCK *)mutex); }
void ci_init_condition(ci_condition *condition) { InitializeConditionVariable((CONDITION_VARIABLE *)condition); }
void ci_wake_all(ci_condition *condition) { WakeAllConditionVariable((CONDITION_VARIABLE *)condition); }
void ci_sleep(ci_condition *condition, ci_mutex *mutex) {
    SleepConditionVariableSRW((CONDITION_VARIABLE *)condition, (SRWLOCK *)mutex, INFINITE, 0);
}

static DWORD WINAPI thread_main(void *closure) {
    (*(void (**)(void *))closure)(closure);
    return 0;
}

/* The processors that the process was confined to, all in one group of at most 64. Or 0, if it may use every group. */
static DWORD_PTR confinement(void) {
    DWORD_PTR mine = 0, all = 0;
    GetProcessAffinityMask(GetCurrentProcess(), &mine, &all);
    return mine == all ? 0 : mine;
}

/* Before Windows 11, a thread stays in its creator's group unless it is moved. The creator's own fills up first. */
static void choose_group(HANDLE thread, DWORD number) {
    GROUP_AFFINITY place = {0};
    WORD groups = GetActiveProcessorGroupCount();
    if (groups < 2 || confinement() || !GetThreadGroupAffinity(GetCurrentThread(), &place)) return;
    DWORD size;
    for (; (size = GetActiveProcessorCount(place.Group)) && number >= size; number -= size) place.Group = (place.Group + 1) % groups;
    place.Mask = size < 8 * sizeof place.Mask ? ((KAFFINITY)1 << size) - 1 : ~(KAFFINITY)0;
    SetThreadGroupAffinity(thread, &place, NULL);
}

int ci_start_thread(ci_thread *thread, int number, void *closure) {
    if (!(*thread = CreateThread(NULL, 0, thread_main, closure, 0, NULL))) return 0;
    choose_group(*thread, (DWORD)number);
    return 1;
}
void ci_join_thread(ci_thread thread) {
    WaitForSingleObject(thread, INFINITE);
    CloseHandle(thread);
}
void ci_yield(void) { SwitchToThread(); }
long ci_process(void) { return 1; }

int ci_cores(void) {
    int cores = 0;
    for (DWORD_PTR mine = confinement(); mine; mine >>= 1) cores += mine & 1;
    if (!cores) cores = (int)GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
    return cores ? cores : 1;
}

double ci_seconds(void) {
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&rate);
    return (double)ticks.QuadPart / (double)rate.QuadPart;
}

void *ci_allocate(size_t bytes) { return _aligned_malloc(bytes, 64); }
void ci_free(void *memory, size_t bytes) { (void)bytes, _aligned_free(memory); }
void ci_release_pages(const void *constant, size_t bytes) { VirtualUnlock((void *)constant, bytes); }

FILE *ci_open_file(const char *path, const char *mode) {
    wchar_t *wide = malloc(LONGEST_PATH * sizeof *wide);
    FILE *file = NULL;
    if (wide && MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, path, -1, wide, LONGEST_PATH))
        file = _wfopen(wide, mode[0] == 'w' ? L"wb" : L"rb");
    free(wide);
    return file;
}

char *ci_beside(const char *name) {
    static const char anchor = 0;
    struct { wchar_t wide[LONGEST_PATH]; char narrow[3 * LONGEST_PATH]; } *path = malloc(sizeof *path);
    char *joined = NULL;
    HMODULE module;
    if (path && GetModuleHandleExA(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT, &anchor, &module) &&
        GetModuleFileNameW(module, path->wide, LONGEST_PATH) &&
        WideCharToMultiByte(CP_UTF8, 0, path->wide, -1, path->narrow, sizeof path->narrow, NULL, NULL))
        joined = sibling(path->narrow, name, '\\');
    free(path);
    return joined;
}

void *ci_open_library(const char *const *names, int count) {
    HMODULE library = NULL;
    for (int n = 0; !library && n < 2 * count; n++)
        if (n >= count || GetModuleHandleA(names[n])) library = LoadLibraryA(names[n % count]);
    return library;
}
void *ci_find_symbol(void *library, const char *name) { return (void *)GetProcAddress(library, name); }

int ci_seek(FILE *file, int64_t offset) { return _fseeki64(file, offset, SEEK_SET); }
int64_t ci_file_size(FILE *file) { return _fseeki64(file, 0, SEEK_END) ? -1 : _ftelli64(file); }

#else
#include <dlfcn.h>
#include <limits.h>
#include <sched.h>
#include <sys/mman.h>
#include <time.h>

enum { LARGE = 256 << 10, HUGE_ENOUGH = 2 << 20 };

void ci_init_mutex(ci_mutex *mutex) { pthread_mutex_init(mutex, NULL); }
void ci_lock(ci_mutex *mutex) { pthread_mutex_lock(mutex); }
void ci_unlock(ci_mutex *mutex) { pthread_mutex_unlock(mutex); }
void ci_init_condition(ci_condition *condition) { pthread_cond_init(condition, NULL); }
void ci_wake_all(ci_condition *condition) { pthread_cond_broadcast(condition); }
void ci_sleep(ci_condition *condition, ci_mutex *mutex) { pthread_cond_wait(condition, mutex); }

static void *thread_main(void *closure) {
    (*(void (**)(void *))closure)(closure);
    return NULL;
}
int ci_start_thread(ci_thread *thread, int number, void *closure) { return (void)number, !pthread_create(thread, NULL, thread_main, closure); }
void ci_join_thread(ci_thread thread) { pthread_join(thread, NULL); }
void ci_yield(void) { sched_yield(); }
long ci_process(void) { return getpid(); }

/* The first two numbers in a cgroup's file. Those that it lacks stay as they are. */
static void read_numbers(const char *folder, const char *name, long *first, long *second) {
    char path[PATH_MAX + 32];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file) return;
    if (fscanf(file, "%ld %ld", first, second) < 1) *first = -1;
    fclose(file);
}

/* A container may be told the host's path and have only the end of it mounted, so every ancestor is tried. */
static long within_quotas(long cores, const char *root, const char *group, int is_version_1) {
    char folder[PATH_MAX], *end;
    int start = snprintf(folder, sizeof folder, "%s/sys/fs/cgroup%s", root, is_version_1 ? "/cpu" : "");
    snprintf(folder + start, sizeof folder - start, "%s", group);
    for (;; *end = 0) {
        long quota = -1, period = 0, unused;
        read_numbers(folder, is_version_1 ? "cpu.cfs_quota_us" : "cpu.max", &quota, &period);
        if (is_version_1) read_numbers(folder, "cpu.cfs_period_us", &period, &unused);
        if (quota > 0 && period > 0 && quota / period < cores) cores = quota / period;
        if (!(end = strrchr(folder + start, '/'))) return cores;
    }
}

static long within_cgroups(long cores, const char *root) {
    char line[PATH_MAX], controllers[256], *group;
    snprintf(line, sizeof line, "%s/proc/self/cgroup", root);
    FILE *groups = fopen(line, "re");
    if (!groups) return within_quotas(cores, root, "", 0);
    while (fgets(line, sizeof line, groups)) { /* number:controllers:path */
        char *names = strchr(line, ':');
        if (!names || !(group = strchr(++names, ':'))) continue;
        *group++ = 0;
        group[strcspn(group, "\n")] = 0;
        snprintf(controllers, sizeof controllers, ",%s,", names);
        if (!*names || strstr(controllers, ",cpu,")) cores = within_quotas(cores, root, group, *names != 0);
    }
    fclose(groups);
    return cores;
}

int ci_cores(void) {
    cpu_set_t allowed;
    long cores = sched_getaffinity(0, sizeof allowed, &allowed) ? sysconf(_SC_NPROCESSORS_ONLN) : CPU_COUNT(&allowed);
    cores = within_cgroups(cores, "");
    return cores < 1 ? 1 : (int)cores;
}

double ci_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

void *ci_allocate(size_t bytes) {
    void *memory;
    if (bytes < LARGE) return posix_memalign(&memory, 64, bytes) ? NULL : memory;
    memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return NULL;
    if (bytes >= HUGE_ENOUGH) madvise(memory, bytes, MADV_HUGEPAGE);
    return memory;
}

void ci_free(void *memory, size_t bytes) {
    if (bytes < LARGE) free(memory);
    else munmap(memory, bytes);
}

void ci_release_pages(const void *constant, size_t bytes) {
    uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE), start = ((uintptr_t)constant + page - 1) / page * page;
    uintptr_t end = ((uintptr_t)constant + bytes) / page * page;
    if (start < end) madvise((void *)start, end - start, MADV_DONTNEED);
}

FILE *ci_open_file(const char *path, const char *mode) { return fopen(path, mode[0] == 'w' ? "wbe" : "rbe"); }

/* Found as the library loads, since its path may be relative to a working directory that later changes. */
static char *own_path;
__attribute__((constructor)) static void find_own_path(void) {
    Dl_info info;
    if (dladdr(&own_path, &info) && info.dli_fname) own_path = realpath(info.dli_fname, NULL);
}
__attribute__((destructor)) static void forget_own_path(void) { free(own_path); }
char *ci_beside(const char *name) { return own_path ? sibling(own_path, name, '/') : NULL; }

void *ci_open_library(const char *const *names, int count) {
    void *library = NULL;
    for (int n = 0; !library && n < 2 * count; n++) library = dlopen(names[n % count], RTLD_NOW | (n < count ? RTLD_NOLOAD : 0));
    return library;
}
void *ci_find_symbol(void *library, const char *name) { return dlsym(library, name); }

int ci_seek(FILE *file, int64_t offset) { return fseeko(file, offset, SEEK_SET); }
int64_t ci_file_size(FILE *file) { return fseeko(file, 0, SEEK_END) ? -1 : ftello(file); }
#endif
