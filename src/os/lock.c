#include "os/lock.h"

#include "base/checked.h"
#include "base/error.h"
#include "os/file.h"
#include "os/parallel.h"
#include "os/sys.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define FOLLOWER "a follower, "

struct wp_lock {
    wp_file file;
    bool real;
    bool is_followers;
    uint64_t token;
    char record[384]; /* of a run's lock: a line that names this process, and one with a token */
    wp_lock *next;
};

static pthread_mutex_t registry_mutex = PTHREAD_MUTEX_INITIALIZER;
static wp_lock *registry;
static unsigned fork_depth;

static void hold_registry(void) {
    pthread_mutex_lock(&registry_mutex);
}

static void release_registry(void) {
    pthread_mutex_unlock(&registry_mutex);
}

static void close_in_child(void) {
    for (wp_lock *lock = registry; lock; lock = lock->next) {
        close(lock->file.fd);
        lock->file.fd = -1;
    }
    registry = NULL;
    fork_depth++;
    release_registry();
}

static void watch_forks(void) {
    pthread_atfork(hold_registry, release_registry, close_in_child);
}

unsigned wp_fork_depth(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    return fork_depth;
}

static wp_status open_lock(const char *path, wp_lock **out, wp_error *error) {
    wp_lock *lock = calloc(1, sizeof *lock);
    if (!lock) {
        return WP_OUT_OF_MEMORY(error);
    }
    (void)wp_fork_depth();
    hold_registry();
    wp_status status = wp_file_open_shared(&lock->file, path, error);
    if (status == WP_OK) {
        lock->next = registry;
        registry = *out = lock;
    }
    release_registry();
    if (status != WP_OK) {
        free(lock);
    }
    return status;
}

static bool holds_record(const wp_lock *lock) {
    char found[sizeof lock->record] = "";
    return wp_file_read(&lock->file, 0, found, strlen(lock->record), NULL) == WP_OK &&
           strcmp(found, lock->record) == 0;
}

void wp_lock_release(wp_lock *lock) {
    if (!lock) {
        return;
    }
    /* Without the token, a writer that this one displaced can tell that it has left. */
    if (*lock->record && holds_record(lock)) {
        (void)wp_file_truncate(&lock->file, strcspn(lock->record, "\n") + 1, NULL);
    }
    hold_registry();
    wp_lock **link = &registry;
    while (*link && *link != lock) {
        link = &(*link)->next;
    }
    if (*link) {
        *link = lock->next;
    }
    wp_file_close(&lock->file);
    release_registry();
    free(lock);
}

static wp_status take(wp_lock *lock, bool wait, wp_error *error) {
    while (wp_sys->lock(lock->file.fd, wait) != 0) {
        if (errno == ENOLCK || errno == ENOSYS || errno == EOPNOTSUPP || errno == EINVAL) {
            return WP_OK;
        }
        if (!wait && (errno == EAGAIN || errno == EACCES)) {
            return WP_LOCKED;
        }
        if (errno != EINTR) {
            return WP_FAIL_SYSTEM(error, errno, "lock", lock->file.path);
        }
    }
    lock->real = true;
    return WP_OK;
}

static void explain_holder(const char *directory, const char *path, wp_error *error) {
    wp_buffer holder = {0};
    bool known = wp_file_load(path, WP_KIB, &holder, NULL) == WP_OK && holder.size;
    const char *who = known ? holder.data : "another process";
    wp_error_set(error, WP_LOCKED,
                 "%s is held by %.*s, and a run takes one writer at a time. "
                 "Close that run first, or use another folder.",
                 directory, (int)strcspn(who, "\n"), who);
    wp_buffer_free(&holder);
}

/* A full disk must not keep a run from resuming or from being pruned, so this may fail. It opens
 * the file anew because only a close sends the bytes to a network file system's server. */
static void write_record(wp_lock *lock) {
    char host[256] = "";
    wp_file file;
    (void)gethostname(host, sizeof host - 1);
    size_t size =
        (size_t)snprintf(lock->record, sizeof lock->record, "%sprocess %d on %s\n%016" PRIx64 "\n",
                         lock->is_followers ? FOLLOWER : "", getpid(), host, lock->token);
    if (wp_file_open_shared(&file, lock->file.path, NULL) == WP_OK) {
        bool written = wp_file_write(&file, 0, lock->record, size, NULL) == WP_OK;
        (void)wp_file_truncate(&file, written ? size : 0, NULL);
        wp_file_close(&file);
    }
}

static bool names_follower(const wp_lock *lock) {
    char start[sizeof FOLLOWER] = "";
    return wp_file_read(&lock->file, 0, start, strlen(FOLLOWER), NULL) == WP_OK &&
           strcmp(start, FOLLOWER) == 0;
}

static wp_status lock_run(const char *directory, bool is_followers, wp_lock **out,
                          wp_error *error) {
    /* A killed process keeps its lock until its last write returns and its memory is unmapped. */
    enum { TRIES = 50, PAUSE_NS = 20000000 };
    wp_path path;
    wp_lock *lock = NULL;
    *out = NULL;
    WP_TRY(wp_path_join(&path, directory, WP_LOCK_NAME, error));
    WP_TRY(open_lock(path.text, &lock, error));
    wp_status status = take(lock, false, error);
    for (int i = 0; status == WP_LOCKED && i < TRIES; i += !names_follower(lock)) {
        wp_clock_sleep(PAUSE_NS);
        status = take(lock, false, error);
    }
    if (status != WP_OK) {
        if (status == WP_LOCKED) {
            explain_holder(directory, path.text, error);
        }
        wp_lock_release(lock);
        return status;
    }
    lock->token = (uint64_t)wp_clock_wall_ns();
    lock->is_followers = is_followers;
    write_record(lock);
    *out = lock;
    return WP_OK;
}

wp_status wp_lock_run(const char *directory, wp_lock **out, wp_error *error) {
    return lock_run(directory, false, out, error);
}

wp_status wp_lock_idle_run(const char *directory, wp_lock **out, wp_error *error) {
    wp_holder holder;
    WP_TRY(wp_lock_find_holder(directory, &holder, &(uint64_t){0}, error));
    if (holder.state != WP_HOLDER_NONE && strncmp(holder.name, FOLLOWER, strlen(FOLLOWER)) != 0) {
        return WP_FAIL(error, WP_LOCKED, "%s is held by %s.", directory, holder.name);
    }
    return lock_run(directory, true, out, error);
}

int wp_lock_is_held(const wp_file *file) {
    return wp_sys->is_locked(file->fd);
}

/* The holder before may have moved the file away while this process waited for it. */
static wp_status is_current(const wp_lock *lock, bool *current, wp_error *error) {
    struct stat held;
    wp_path_facts named;
    if (WP_RETRY(wp_sys->fstat(lock->file.fd, &held)) != 0) {
        return WP_FAIL_SYSTEM(error, errno, "look at", lock->file.path);
    }
    WP_TRY(wp_path_inspect(lock->file.path, &named, error));
    *current = named.kind == WP_PATH_FILE && named.inode == held.st_ino;
    return WP_OK;
}

wp_status wp_lock_wait(const char *path, wp_lock **out, wp_error *error) {
    *out = NULL;
    for (;;) {
        wp_lock *lock = NULL;
        bool current = false;
        WP_TRY(open_lock(path, &lock, error));
        wp_status status = take(lock, true, error);
        if (status == WP_OK) {
            status = is_current(lock, &current, error);
        }
        if (status == WP_OK && (current || !lock->real)) {
            *out = lock;
            return WP_OK;
        }
        wp_lock_release(lock);
        WP_TRY(status);
    }
}

wp_status wp_lock_check(const wp_lock *lock, const char *directory, bool *lapsed, wp_error *error) {
    wp_buffer found = {0};
    bool current = false;
    WP_TRY(is_current(lock, &current, error));
    wp_status status = wp_file_load(lock->file.path, WP_KIB, &found, error);
    const char *record = status == WP_OK ? wp_buffer_string(&found) : "";
    size_t name_size = strcspn(record, "\n");
    bool ours = strcmp(record, lock->record) == 0;
    *lapsed = !ours || !current;
    if (!ours && strlen(record) > name_size + 1) {
        status = WP_FAIL(error, WP_LOCKED,
                         "%s was taken over by %.*s, so this job no longer writes to it. A run "
                         "takes one writer at a time.",
                         directory, (int)name_size, record);
    }
    wp_buffer_free(&found);
    return status == WP_NOT_FOUND ? WP_OK : status;
}

bool wp_lock_is_in_place(const wp_lock *lock) {
    bool current = false;
    return is_current(lock, &current, NULL) != WP_OK || current;
}

wp_status wp_lock_renew(wp_lock **lock, const char *directory, wp_error *error) {
    wp_lock *fresh = NULL;
    if (wp_lock_is_in_place(*lock)) {
        write_record(*lock);
        return WP_OK;
    }
    WP_TRY(wp_lock_run(directory, &fresh, error));
    fresh->token = (*lock)->token;
    write_record(fresh);
    wp_lock_release(*lock);
    *lock = fresh;
    return WP_OK;
}

uint64_t wp_lock_token(const wp_lock *lock) {
    return lock->token;
}

static bool names_this_host(const char *name) {
    char host[256] = "";
    const char *on = strstr(name, " on ");
    (void)gethostname(host, sizeof host - 1);
    return on && strcmp(on + strlen(" on "), host) == 0;
}

wp_status wp_lock_find_holder(const char *directory, wp_holder *out, uint64_t *token,
                              wp_error *error) {
    char record[sizeof out->name] = "";
    wp_path path;
    wp_file file;
    *out = (wp_holder){.state = WP_HOLDER_NONE};
    *token = 0;
    WP_TRY(wp_path_join(&path, directory, WP_LOCK_NAME, error));
    wp_status status = wp_file_open(&file, path.text, error);
    if (status != WP_OK) {
        return status == WP_NOT_FOUND ? WP_OK : status;
    }
    /* The lock comes first: a holder that leaves takes its token out before it unlocks. */
    int locked = wp_sys->is_locked(file.fd);
    status = wp_file_read(&file, 0, record, wp_min(file.size_bytes, sizeof record - 1), error);
    wp_file_close(&file);
    size_t name_size = strcspn(record, "\n");
    (void)snprintf(out->name, sizeof out->name, "%.*s", (int)name_size, record);
    *token = status == WP_OK ? strtoull(record + name_size, NULL, 16) : 0;
    if (locked == 1) {
        out->state = WP_HOLDER_LIVE;
    } else if (*token) {
        out->state =
            locked == 0 && names_this_host(out->name) ? WP_HOLDER_KILLED : WP_HOLDER_UNSURE;
    }
    return status == WP_CORRUPT ? WP_OK : status; /* the record was cut short meanwhile */
}

bool wp_lock_is_real(const wp_lock *lock) {
    return lock->real;
}

wp_status wp_lock_store(wp_lock *lock, const void *data, size_t size, wp_error *error) {
    WP_TRY(wp_file_write(&lock->file, 0, data, size, error));
    WP_TRY(wp_file_truncate(&lock->file, size, error));
    return wp_file_sync(&lock->file, error);
}
