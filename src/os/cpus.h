/* How many processors this process may use. */
#ifndef WP_OS_CPUS_H
#define WP_OS_CPUS_H

/* The smaller of the affinity mask and the cgroup quota, rounded up. At least 1. */
int wp_cpus_usable(void);

/* The tightest quota on the cgroups listed in `membership` (as /proc/self/cgroup has them) and on
 * their ancestors under `mount`, for cgroup versions 1 and 2. INT_MAX if there is none. */
int wp_cpus_quota(const char *membership, const char *mount);

#endif
