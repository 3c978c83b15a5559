/* How much more memory, and how many processors, this process may take. Control groups count, in
 * versions 1 and 2. */
#ifndef WP_OS_LIMITS_H
#define WP_OS_LIMITS_H

#include <stdbool.h>
#include <stdint.h>

/* One way of counting a process's memory. */
typedef struct wp_memory_use {
    uint64_t now_bytes;
    uint64_t peak_bytes;
    uint64_t free_bytes; /* under the tightest limit; UINT64_MAX for none */
} wp_memory_use;

typedef struct wp_memory {
    wp_memory_use mapped;   /* under the limits on address space and data */
    wp_memory_use resident; /* under the machine and the cgroups, which other processes share */
} wp_memory;

wp_memory wp_memory_measure(void);
/* Whether `mapped` has a limit at all. Far cheaper than measuring. */
bool wp_memory_limits_mapping(void);

/* What the cgroups leave, given as for wp_cpus_quota. Cached files count as free. */
uint64_t wp_memory_free_in_cgroups(const char *membership, const char *mount);

/* The smaller of the affinity mask and the cgroup quota, rounded up. At least 1. */
int wp_cpus_usable(void);

/* The tightest quota on the cgroups listed in `membership` (as /proc/self/cgroup has them) and on
 * their ancestors under `mount`, for cgroup versions 1 and 2. INT_MAX if there is none. */
int wp_cpus_quota(const char *membership, const char *mount);

#endif
