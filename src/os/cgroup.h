/* The limits that control groups put on this process, in versions 1 and 2. */
#ifndef WP_OS_CGROUP_H
#define WP_OS_CGROUP_H

#include <stdint.h>

#define WP_CGROUP_MEMBERSHIP "/proc/self/cgroup"
#define WP_CGROUP_MOUNT "/sys/fs/cgroup"

enum { WP_KERNEL_TEXT_BYTES = 4096 };

/* Reads a pseudo-file of the kernel's, which is not storage: one that is missing reads as empty. */
void wp_kernel_text(const char *folder, const char *name, char text[WP_KERNEL_TEXT_BYTES]);

/* The lowest that `limit` gives for the folders of the groups listed in `membership` that have the
 * controller, and of their ancestors under `mount`. UINT64_MAX if there is none. */
uint64_t wp_cgroup_tightest(const char *membership, const char *mount, const char *controller,
                            uint64_t (*limit)(const char *folder));

#endif
