/* Open-file-description locks. The kernel drops one when its holder dies. A forked child closes its
 * copy, because data workers outlive a killed parent. */
#ifndef WP_OS_LOCK_H
#define WP_OS_LOCK_H

#include "os/file.h"

#define WP_LOCK_NAME ".waypost.lock"

typedef struct wp_lock wp_lock;

/* Takes a run's lock and records this host and process in it. WP_LOCKED names the holder. */
wp_status wp_lock_run(const char *directory, wp_lock **out, wp_error *error);

/* The same for a follower's short turn, which others wait for. WP_LOCKED at once unless the last
 * writer has closed the run. */
wp_status wp_lock_idle_run(const char *directory, wp_lock **out, wp_error *error);

/* Goes by the record in the file, so it also works where locks do not. WP_LOCKED if another writer
 * has come since and is still there. The lock has `lapsed` if that one has left, or if the file is
 * gone or is another one. */
wp_status wp_lock_check(const wp_lock *lock, const char *directory, bool *lapsed, wp_error *error);
/* False once its path is known to lead elsewhere. */
bool wp_lock_is_in_place(const wp_lock *lock);
/* Takes a lapsed lock again. */
wp_status wp_lock_renew(wp_lock **lock, const char *directory, wp_error *error);

/* What tells this holder from every other. Renewing the lock keeps it. */
uint64_t wp_lock_token(const wp_lock *lock);
/* Looks at a run's lock, and needs no right to write. `token` is 0 if the record has none. */
wp_status wp_lock_find_holder(const char *directory, wp_holder *out, uint64_t *token,
                              wp_error *error);

/* 1 if anyone has locked that file, 0 if not, and -1 if the file system cannot tell. */
int wp_lock_is_held(const wp_file *file);

/* Waits for the lock on a file that holders may rename or remove, creating it if need be. */
wp_status wp_lock_wait(const char *path, wp_lock **out, wp_error *error);

/* False on a file system that has no locks: then the calls above succeed and exclude nobody. */
bool wp_lock_is_real(const wp_lock *lock);

/* Replaces the locked file's content, and syncs it. */
wp_status wp_lock_store(wp_lock *lock, const void *data, size_t size, wp_error *error);

void wp_lock_release(wp_lock *lock);

/* How many forks lie between the program's start and this process, counted from the first call. */
unsigned wp_fork_depth(void);

#endif
