#include "os/cpus.h"

#include "base/checked.h"
#include "os/cgroup.h"

#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

static uint64_t folder_quota(const char *folder) {
    char text[WP_KERNEL_TEXT_BYTES];
    char *rest = NULL;
    wp_kernel_text(folder, "/cpu.max", text);
    long quota = strtol(text, &rest, 10);
    long period = strtol(rest, NULL, 10);
    if (quota <= 0) {
        wp_kernel_text(folder, "/cpu.cfs_quota_us", text);
        quota = strtol(text, NULL, 10);
        wp_kernel_text(folder, "/cpu.cfs_period_us", text);
        period = strtol(text, NULL, 10);
    }
    return quota > 0 && period > 0 ? (uint64_t)((quota - 1) / period + 1) : UINT64_MAX;
}

int wp_cpus_quota(const char *membership, const char *mount) {
    return (int)wp_min(wp_cgroup_tightest(membership, mount, "cpu", folder_quota), INT_MAX);
}

static int process_quota;

static void find_quota(void) {
    process_quota = wp_cpus_quota(WP_CGROUP_MEMBERSHIP, WP_CGROUP_MOUNT);
}

int wp_cpus_usable(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    cpu_set_t allowed;
    pthread_once(&once, find_quota);
    int count = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                    ? CPU_COUNT(&allowed)
                    : (int)sysconf(_SC_NPROCESSORS_ONLN);
    count = count < process_quota ? count : process_quota;
    return count < 1 ? 1 : count;
}
