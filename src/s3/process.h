/* Running a shell command for what it prints. */
#ifndef WP_S3_PROCESS_H
#define WP_S3_PROCESS_H

#include "base/buffer.h"
#include "os/parallel.h"

/* Appends the output. `exit_status` is as a shell gives it. A command that hangs is killed. */
wp_status wp_process_run(const char *command, char *const *environment, wp_progress *progress,
                         wp_buffer *output, int *exit_status, wp_error *error);

#endif
