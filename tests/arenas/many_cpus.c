// Preloaded, this makes the OS report $CPU_COUNT CPUs. A thread remembers the mask that it is given,
// and goes on running where it was.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static __thread unsigned char own_mask[1024];
static __thread int has_own_mask;

static long cpu_count(void) { return atol(getenv("CPU_COUNT")); }

long sysconf(int name) {
    long (*real)(int) = dlsym(RTLD_NEXT, "sysconf");
    return name == _SC_NPROCESSORS_CONF || name == _SC_NPROCESSORS_ONLN ? cpu_count() : real(name);
}

int sched_getaffinity(pid_t thread, size_t bytes, cpu_set_t* mask) {
    if (8 * bytes < (size_t)cpu_count()) {
        errno = EINVAL;
        return -1;
    }
    memset(mask, 0, bytes);
    for (long cpu = 0; cpu < cpu_count(); ++cpu)
        if (thread != 0 || !has_own_mask || own_mask[cpu / 8] >> cpu % 8 & 1)
            CPU_SET_S(cpu, bytes, mask);
    return 0;
}

int sched_setaffinity(pid_t thread, size_t bytes, const cpu_set_t* mask) {
    if (thread == 0 || thread == gettid()) {
        memset(own_mask, 0, sizeof own_mask);
        memcpy(own_mask, mask, bytes < sizeof own_mask ? bytes : sizeof own_mask);
        has_own_mask = 1;
    }
    return 0;
}
