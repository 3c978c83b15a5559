#include "base/cpus.h"

#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { TEXT_BYTES = 4096 };

/* Kernel pseudo-files, not storage: a failure only means that there is no limit to find. */
static void read_text(const char *folder, const char *name, char text[TEXT_BYTES]) {
    char path[2 * TEXT_BYTES];
    (void)snprintf(path, sizeof path, "%s%s", folder, name);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t size = fd < 0 ? 0 : read(fd, text, TEXT_BYTES - 1);
    text[size < 0 ? 0 : size] = '\0';
    if (fd >= 0) {
        close(fd);
    }
}

static int folder_quota(const char *folder) {
    char text[TEXT_BYTES];
    char *rest = NULL;
    read_text(folder, "/cpu.max", text);
    long quota = strtol(text, &rest, 10);
    long period = strtol(rest, NULL, 10);
    if (quota <= 0) {
        read_text(folder, "/cpu.cfs_quota_us", text);
        quota = strtol(text, NULL, 10);
        read_text(folder, "/cpu.cfs_period_us", text);
        period = strtol(text, NULL, 10);
    }
    return quota > 0 && period > 0 && quota / period < INT_MAX ? (int)((quota - 1) / period + 1)
                                                               : INT_MAX;
}

int wp_cpus_quota(const char *membership, const char *mount) {
    char lines[TEXT_BYTES];
    char *state = NULL;
    int tightest = INT_MAX;
    read_text(membership, "", lines);
    for (char *line = strtok_r(lines, "\n", &state); line; line = strtok_r(NULL, "\n", &state)) {
        char *controllers = strchr(line, ':');
        char *group = controllers ? strchr(++controllers, ':') : NULL;
        if (!group) {
            continue;
        }
        *group++ = '\0';
        if (*controllers && !strstr(controllers, "cpu")) {
            continue;
        }
        char folder[TEXT_BYTES];
        (void)snprintf(folder, sizeof folder, "%s/%s%s", mount, controllers, group);
        for (char *end = folder + strlen(folder); end && end >= folder + strlen(mount);
             end = strrchr(folder, '/')) {
            *end = '\0';
            int quota = folder_quota(folder);
            tightest = quota < tightest ? quota : tightest;
        }
    }
    return tightest;
}

static int process_quota;

static void find_quota(void) {
    process_quota = wp_cpus_quota("/proc/self/cgroup", "/sys/fs/cgroup");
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
