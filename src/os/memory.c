#include "os/memory.h"

#include "base/checked.h"
#include "os/cgroup.h"

#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

/* `label` starts with the line break before it. */
static uint64_t number_after(const char *text, const char *label) {
    const char *found = strstr(text, label);
    return found ? strtoull(found + strlen(label), NULL, 10) : 0;
}

/* UINT64_MAX for "max", or if there is no such file. */
static uint64_t number_in(const char *folder, const char *name) {
    char text[WP_KERNEL_TEXT_BYTES];
    char *end = NULL;
    wp_kernel_text(folder, name, text);
    uint64_t number = strtoull(text, &end, 10);
    return end == text ? UINT64_MAX : number;
}

static uint64_t free_in_group(const char *folder) {
    char facts[WP_KERNEL_TEXT_BYTES];
    uint64_t limit =
        wp_min(wp_min(number_in(folder, "/memory.max"), number_in(folder, "/memory.high")),
               number_in(folder, "/memory.limit_in_bytes"));
    if (limit >= UINT64_MAX / 4) {
        return UINT64_MAX;
    }
    uint64_t used =
        wp_min(number_in(folder, "/memory.current"), number_in(folder, "/memory.usage_in_bytes"));
    wp_kernel_text(folder, "/memory.stat", facts);
    /* Version 1 counts the groups below only in its totals. */
    uint64_t cached =
        wp_max(number_after(facts, "\nactive_file ") + number_after(facts, "\ninactive_file "),
               number_after(facts, "\ntotal_active_file ") +
                   number_after(facts, "\ntotal_inactive_file "));
    return wp_less(limit, used == UINT64_MAX ? 0 : wp_less(used, cached));
}

uint64_t wp_memory_free_in_cgroups(const char *membership, const char *mount) {
    return wp_cgroup_tightest(membership, mount, "memory", free_in_group);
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
    char process[WP_KERNEL_TEXT_BYTES];
    char machine[WP_KERNEL_TEXT_BYTES];
    wp_kernel_text("/proc/self", "/status", process);
    wp_kernel_text("/proc", "/meminfo", machine);
    uint64_t mapped = number_after(process, "\nVmSize:") * WP_KIB;
    uint64_t data = number_after(process, "\nVmData:") * WP_KIB;
    uint64_t available = number_after(machine, "\nMemAvailable:") * WP_KIB;
    return (wp_memory){{mapped, number_after(process, "\nVmPeak:") * WP_KIB,
                        wp_min(free_under(RLIMIT_AS, mapped), free_under(RLIMIT_DATA, data))},
                       {number_after(process, "\nVmRSS:") * WP_KIB,
                        number_after(process, "\nVmHWM:") * WP_KIB,
                        wp_min(*machine ? available : UINT64_MAX,
                               wp_memory_free_in_cgroups(WP_CGROUP_MEMBERSHIP, WP_CGROUP_MOUNT))}};
}
