#include "os/limits.h"

#include "base/checked.h"

#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#define CGROUP_MEMBERSHIP "/proc/self/cgroup"
#define CGROUP_MOUNT "/sys/fs/cgroup"

enum { TEXT_BYTES = 4096 };

/* Reads a pseudo-file of the kernel's, which is not storage: one that is missing reads as empty. */
static void kernel_text(const char *folder, const char *name, char text[TEXT_BYTES]) {
    char path[2 * TEXT_BYTES];
    (void)snprintf(path, sizeof path, "%s%s", folder, name);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t size = fd < 0 ? 0 : read(fd, text, TEXT_BYTES - 1);
    text[size < 0 ? 0 : size] = '\0';
    if (fd >= 0) {
        close(fd);
    }
}

/* The lowest that `limit` gives for the folders of the groups listed in `membership` that have the
 * controller, and of their ancestors under `mount`. UINT64_MAX if there is none. */
static uint64_t tightest_limit(const char *membership, const char *mount, const char *controller,
                               uint64_t (*limit)(const char *folder)) {
    char lines[TEXT_BYTES];
    char *state = NULL;
    uint64_t tightest = UINT64_MAX;
    kernel_text(membership, "", lines);
    for (char *line = strtok_r(lines, "\n", &state); line; line = strtok_r(NULL, "\n", &state)) {
        char *controllers = strchr(line, ':');
        char *group = controllers ? strchr(++controllers, ':') : NULL;
        if (!group) {
            continue;
        }
        *group++ = '\0';
        if (*controllers && !strstr(controllers, controller)) {
            continue;
        }
        char folder[TEXT_BYTES];
        (void)snprintf(folder, sizeof folder, "%s/%s%s", mount, controllers, group);
        for (char *end = folder + strlen(folder); end && end >= folder + strlen(mount);
             end = strrchr(folder, '/')) {
            *end = '\0';
            tightest = wp_min(tightest, limit(folder));
        }
    }
    return tightest;
}

/* `label` starts with the line break before it. */
static uint64_t number_after(const char *text, const char *label) {
    const char *found = strstr(text, label);
    return found ? strtoull(found + strlen(label), NULL, 10) : 0;
}

/* UINT64_MAX for "max", or if there is no such file. */
static uint64_t number_in(const char *folder, const char *name) {
    char text[TEXT_BYTES];
    char *end = NULL;
    kernel_text(folder, name, text);
    uint64_t number = strtoull(text, &end, 10);
    return end == text ? UINT64_MAX : number;
}

static uint64_t free_in_group(const char *folder) {
    char facts[TEXT_BYTES];
    uint64_t limit =
        wp_min(wp_min(number_in(folder, "/memory.max"), number_in(folder, "/memory.high")),
               number_in(folder, "/memory.limit_in_bytes"));
    if (limit >= UINT64_MAX / 4) {
        return UINT64_MAX;
    }
    uint64_t used =
        wp_min(number_in(folder, "/memory.current"), number_in(folder, "/memory.usage_in_bytes"));
    kernel_text(folder, "/memory.stat", facts);
    /* Version 1 counts the groups below only in its totals. */
    uint64_t cached =
        wp_max(number_after(facts, "\nactive_file ") + number_after(facts, "\ninactive_file "),
               number_after(facts, "\ntotal_active_file ") +
                   number_after(facts, "\ntotal_inactive_file "));
    return wp_less(limit, used == UINT64_MAX ? 0 : wp_less(used, cached));
}

uint64_t wp_memory_free_in_cgroups(const char *membership, const char *mount) {
    return tightest_limit(membership, mount, "memory", free_in_group);
}

static uint64_t free_under(int resource, uint64_t used_bytes) {
    struct rlimit limit;
    return getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY
               ? UINT64_MAX
               : wp_less(limit.rlim_cur, used_bytes);
}

bool wp_memory_limits_mapping(void) {
    return wp_min(free_under(RLIMIT_AS, 0), free_under(RLIMIT_DATA, 0)) != UINT64_MAX;
}

wp_memory wp_memory_measure(void) {
    char process[TEXT_BYTES];
    char machine[TEXT_BYTES];
    kernel_text("/proc/self", "/status", process);
    kernel_text("/proc", "/meminfo", machine);
    uint64_t mapped = number_after(process, "\nVmSize:") * WP_KIB;
    uint64_t data = number_after(process, "\nVmData:") * WP_KIB;
    uint64_t available = number_after(machine, "\nMemAvailable:") * WP_KIB;
    return (wp_memory){{mapped, number_after(process, "\nVmPeak:") * WP_KIB,
                        wp_min(free_under(RLIMIT_AS, mapped), free_under(RLIMIT_DATA, data))},
                       {number_after(process, "\nVmRSS:") * WP_KIB,
                        number_after(process, "\nVmHWM:") * WP_KIB,
                        wp_min(*machine ? available : UINT64_MAX,
                               wp_memory_free_in_cgroups(CGROUP_MEMBERSHIP, CGROUP_MOUNT))}};
}

static uint64_t folder_quota(const char *folder) {
    char text[TEXT_BYTES];
    char *rest = NULL;
    kernel_text(folder, "/cpu.max", text);
    long quota = strtol(text, &rest, 10);
    long period = strtol(rest, NULL, 10);
    if (quota <= 0) {
        kernel_text(folder, "/cpu.cfs_quota_us", text);
        quota = strtol(text, NULL, 10);
        kernel_text(folder, "/cpu.cfs_period_us", text);
        period = strtol(text, NULL, 10);
    }
    return quota > 0 && period > 0 ? (uint64_t)((quota - 1) / period + 1) : UINT64_MAX;
}

int wp_cpus_quota(const char *membership, const char *mount) {
    return (int)wp_min(tightest_limit(membership, mount, "cpu", folder_quota), INT_MAX);
}

static int process_quota;

static void find_quota(void) {
    process_quota = wp_cpus_quota(CGROUP_MEMBERSHIP, CGROUP_MOUNT);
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
