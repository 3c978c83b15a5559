#include "support/disk.h"

#include "os/sys.h"

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static _Atomic(disk_rule) current_rule;
static _Atomic(disk_observer) current_observer;
static atomic_long calls;
static _Atomic uint64_t pretended_free_bytes;
static pthread_mutex_t observing = PTHREAD_MUTEX_INITIALIZER;

/* ---- The seam -------------------------------------------------------------------------------- */

static bool admit(disk_call *call) {
    static _Thread_local char path[4096];
    disk_rule rule = current_rule;
    if ((rule || current_observer) && !call->path) {
        char link[32];
        (void)snprintf(link, sizeof link, "/proc/self/fd/%d", call->fd);
        ssize_t size = readlink(link, path, sizeof path - 1);
        path[size > 0 ? size : 0] = '\0';
        call->path = path;
    }
    call->number = atomic_fetch_add_explicit(&calls, 1, memory_order_relaxed);
    int number = rule ? rule(call) : 0;
    if (number) {
        errno = number;
    } else if (current_observer) {
        pthread_mutex_lock(&observing);
    }
    return number == 0;
}

static ssize_t report(const disk_call *call, ssize_t result) {
    disk_observer observer = current_observer;
    if (observer) {
        int number = errno;
        observer(call, result);
        pthread_mutex_unlock(&observing);
        errno = number;
    }
    return result;
}

#define PASS(call, real) (admit(&(call)) ? report(&(call), wp_sys_posix.real) : -1)

static int seam_open(const char *path, int flags, mode_t mode) {
    disk_call call = {flags & O_CREAT ? DISK_CREATE : DISK_OPEN, .path = path, .flags = flags};
    call.created = call.kind == DISK_CREATE && access(path, F_OK) != 0;
    return (int)PASS(call, open(path, flags, mode));
}

/* Linux frees the descriptor even when close fails. */
static int seam_close(int fd) {
    disk_call call = {DISK_CLOSE, .fd = fd};
    if (admit(&call)) {
        return (int)report(&call, wp_sys_posix.close(fd));
    }
    int number = errno;
    wp_sys_posix.close(fd);
    errno = number;
    return -1;
}

static ssize_t seam_pread(int fd, void *data, size_t size, off_t offset) {
    disk_call call = {DISK_READ, .fd = fd, .data = data, .offset = offset, .size = size};
    return PASS(call, pread(fd, data, call.size, offset));
}

static ssize_t seam_pwrite(int fd, const void *data, size_t size, off_t offset) {
    disk_call call = {DISK_WRITE, .fd = fd, .data = data, .offset = offset, .size = size};
    return PASS(call, pwrite(fd, data, call.size, offset));
}

static int seam_fsync(int fd) {
    disk_call call = {DISK_SYNC, .fd = fd};
    return (int)PASS(call, fsync(fd));
}

static int seam_fallocate(int fd, off_t size) {
    disk_call call = {DISK_ALLOCATE, .fd = fd, .size = (size_t)size};
    return (int)PASS(call, fallocate(fd, size));
}

static int seam_ftruncate(int fd, off_t size) {
    disk_call call = {DISK_TRUNCATE, .fd = fd, .size = (size_t)size};
    return (int)PASS(call, ftruncate(fd, size));
}

static int seam_set_direct(int fd, bool direct) {
    disk_call call = {DISK_DIRECT, .fd = fd, .flags = direct};
    return (int)PASS(call, set_direct(fd, direct));
}

static int seam_lock(int fd, bool wait) {
    disk_call call = {DISK_LOCK, .fd = fd};
    return (int)PASS(call, lock(fd, wait));
}

static int seam_fstat(int fd, struct stat *facts) {
    disk_call call = {DISK_STAT, .fd = fd};
    return (int)PASS(call, fstat(fd, facts));
}

static int seam_stat(const char *path, struct stat *facts, bool follow) {
    disk_call call = {DISK_STAT, .path = path};
    return (int)PASS(call, stat(path, facts, follow));
}

static int seam_statvfs(const char *path, struct statvfs *facts) {
    disk_call call = {DISK_SPACE, .path = path};
    int result = (int)PASS(call, statvfs(path, facts));
    if (result == 0 && pretended_free_bytes) {
        facts->f_bavail = pretended_free_bytes / facts->f_frsize;
    }
    return result;
}

static int seam_mkdir(const char *path) {
    disk_call call = {DISK_MKDIR, .path = path};
    return (int)PASS(call, mkdir(path));
}

static int seam_rmdir(const char *path) {
    disk_call call = {DISK_RMDIR, .path = path};
    return (int)PASS(call, rmdir(path));
}

static int seam_unlink(const char *path) {
    disk_call call = {DISK_UNLINK, .path = path};
    return (int)PASS(call, unlink(path));
}

static int seam_link(const char *from, const char *to) {
    disk_call call = {DISK_LINK, .path = from, .to = to};
    return (int)PASS(call, link(from, to));
}

static int seam_rename(const char *from, const char *to, unsigned flags) {
    disk_call call = {DISK_RENAME, .path = from, .to = to, .flags = flags};
    return (int)PASS(call, rename(from, to, flags));
}

static ssize_t seam_read_folder(int fd, void *records, size_t size) {
    disk_call call = {DISK_LIST, .fd = fd};
    return PASS(call, read_folder(fd, records, size));
}

/* Before main, so that no thread of the library can be reading the pointer. */
__attribute__((constructor)) static void install(void) {
    static wp_sys_calls seam;
    seam = wp_sys_posix;
    seam.open = seam_open;
    seam.close = seam_close;
    seam.pread = seam_pread;
    seam.pwrite = seam_pwrite;
    seam.fsync = seam_fsync;
    seam.fallocate = seam_fallocate;
    seam.ftruncate = seam_ftruncate;
    seam.set_direct = seam_set_direct;
    seam.lock = seam_lock;
    seam.fstat = seam_fstat;
    seam.stat = seam_stat;
    seam.statvfs = seam_statvfs;
    seam.mkdir = seam_mkdir;
    seam.rmdir = seam_rmdir;
    seam.unlink = seam_unlink;
    seam.link = seam_link;
    seam.rename = seam_rename;
    seam.read_folder = seam_read_folder;
    wp_sys = &seam;
}

void disk_set_rule(disk_rule rule) {
    calls = 0;
    current_rule = rule;
}

void disk_set_observer(disk_observer observer) {
    current_observer = observer;
}

/* ---- Ready rules ----------------------------------------------------------------------------- */

static disk_kind chosen_kind;
static const char *chosen_part;
static int chosen_number;

static int fail_chosen(disk_call *call) {
    return call->kind == chosen_kind && strstr(call->path, chosen_part) ? chosen_number : 0;
}

void disk_fail(disk_kind kind, const char *part, int number) {
    chosen_kind = kind;
    chosen_part = part;
    chosen_number = number;
    disk_set_rule(fail_chosen);
}

static pthread_mutex_t gate = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t gate_moved = PTHREAD_COND_INITIALIZER;
static bool gate_shut;
static bool somebody_held;

static int hold_chosen(disk_call *call) {
    pthread_mutex_lock(&gate);
    while (gate_shut && call->kind == chosen_kind) {
        somebody_held = true;
        pthread_cond_broadcast(&gate_moved);
        pthread_cond_wait(&gate_moved, &gate);
    }
    pthread_mutex_unlock(&gate);
    return 0;
}

void disk_hold(disk_kind kind) {
    pthread_mutex_lock(&gate);
    chosen_kind = kind;
    gate_shut = true;
    somebody_held = false;
    pthread_mutex_unlock(&gate);
    disk_set_rule(hold_chosen);
}

void disk_wait_until_held(void) {
    pthread_mutex_lock(&gate);
    while (!somebody_held) {
        pthread_cond_wait(&gate_moved, &gate);
    }
    pthread_mutex_unlock(&gate);
}

void disk_release(void) {
    pthread_mutex_lock(&gate);
    gate_shut = false;
    pthread_cond_broadcast(&gate_moved);
    pthread_mutex_unlock(&gate);
}

void disk_pretend_free_bytes(uint64_t free_bytes) {
    pretended_free_bytes = free_bytes;
}

void disk_reset(void) {
    disk_release();
    disk_set_rule(NULL);
    disk_set_observer(NULL);
    disk_pretend_free_bytes(0);
}

const char *disk_kind_name(disk_kind kind) {
    static const char *const names[] = {"open",  "create",    "close",    "read",       "write",
                                        "fsync", "fallocate", "truncate", "set direct", "lock",
                                        "stat",  "statvfs",   "mkdir",    "rmdir",      "unlink",
                                        "link",  "rename",    "list"};
    return names[kind];
}

bool disk_call_writes(const disk_call *call) {
    switch (call->kind) {
    case DISK_CREATE:
    case DISK_WRITE:
    case DISK_ALLOCATE:
    case DISK_TRUNCATE:
    case DISK_MKDIR:
    case DISK_RMDIR:
    case DISK_UNLINK:
    case DISK_LINK:
    case DISK_RENAME:
        return true;
    default:
        return false;
    }
}
