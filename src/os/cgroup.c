#include "os/cgroup.h"

#include "base/checked.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

void wp_kernel_text(const char *folder, const char *name, char text[WP_KERNEL_TEXT_BYTES]) {
    char path[2 * WP_KERNEL_TEXT_BYTES];
    (void)snprintf(path, sizeof path, "%s%s", folder, name);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t size = fd < 0 ? 0 : read(fd, text, WP_KERNEL_TEXT_BYTES - 1);
    text[size < 0 ? 0 : size] = '\0';
    if (fd >= 0) {
        close(fd);
    }
}

uint64_t wp_cgroup_tightest(const char *membership, const char *mount, const char *controller,
                            uint64_t (*limit)(const char *folder)) {
    char lines[WP_KERNEL_TEXT_BYTES];
    char *state = NULL;
    uint64_t tightest = UINT64_MAX;
    wp_kernel_text(membership, "", lines);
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
        char folder[WP_KERNEL_TEXT_BYTES];
        (void)snprintf(folder, sizeof folder, "%s/%s%s", mount, controllers, group);
        for (char *end = folder + strlen(folder); end && end >= folder + strlen(mount);
             end = strrchr(folder, '/')) {
            *end = '\0';
            tightest = wp_min(tightest, limit(folder));
        }
    }
    return tightest;
}
