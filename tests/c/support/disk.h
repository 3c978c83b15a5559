/* Stands between the library and the file system, through the store's seam. A test's rule sees each
 * call before it is made, and may fail it, shorten it, hold it up or kill the process. */
#ifndef WP_TESTS_DISK_H
#define WP_TESTS_DISK_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

typedef enum disk_kind {
    DISK_OPEN,
    DISK_CREATE,
    DISK_CLOSE,
    DISK_READ,
    DISK_WRITE,
    DISK_SYNC,
    DISK_ALLOCATE,
    DISK_TRUNCATE,
    DISK_DIRECT,
    DISK_LOCK,
    DISK_STAT,
    DISK_SPACE,
    DISK_MKDIR,
    DISK_RMDIR,
    DISK_UNLINK,
    DISK_LINK,
    DISK_RENAME,
    DISK_LIST
} disk_kind;

typedef struct disk_call {
    disk_kind kind;
    long number;      /* counts from 0 since the rule was set */
    const char *path; /* also for a call on a descriptor */
    const char *to;   /* the new name of a link or rename */
    bool created;     /* by this DISK_CREATE, which may also open a file that is there */
    int fd;
    unsigned flags;
    const void *data;
    off_t offset;
    size_t size; /* a rule may lower it */
} disk_call;

/* Runs on whichever thread makes the call. Returns 0 to let it through, or an errno. */
typedef int (*disk_rule)(disk_call *call);
typedef void (*disk_observer)(const disk_call *call, ssize_t result);

/* NULL lets everything through. */
void disk_set_rule(disk_rule rule);
/* Told of each call after it is made. Calls are then made one at a time. */
void disk_set_observer(disk_observer observer);

/* A ready rule: calls of one kind fail if their path contains `part`. */
void disk_fail(disk_kind kind, const char *part, int number);
/* A ready rule: calls of one kind wait until disk_release. */
void disk_hold(disk_kind kind);
void disk_wait_until_held(void);
void disk_release(void);

void disk_pretend_free_bytes(uint64_t free_bytes);
/* Undoes all of the above. */
void disk_reset(void);

const char *disk_kind_name(disk_kind kind);
/* Whether a read-only file system would refuse the call. */
bool disk_call_writes(const disk_call *call);

#endif
