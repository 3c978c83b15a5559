/* Committing, deleting and sweeping checkpoints.
 *
 * Invariants:
 *  1. A checkpoint exists exactly when a folder with a checkpoint's name holds manifest.json.
 *  2. Every byte and every name in that folder is durable before the folder gets its name.
 *  3. A commit is acknowledged only when both of its renames are durable.
 *  4. At every instant, and after a power cut, an incomplete folder is marked as such: by its own
 *     name, or by holding the manifest under its temporary name. Unmarked and incomplete is damage.
 *  5. A deletion marks the folder, durably, before it removes any file. The manifest goes first.
 *  6. Only marked folders are swept, and only files with Waypost's own names are removed.
 *  7. No two commits have the same number, even where locks do not reach across machines. */
#ifndef WP_STORE_COMMIT_H
#define WP_STORE_COMMIT_H

#include "format/manifest.h"
#include "store/layout.h"

/* Claims the next number that is at least `lowest`, by creating its unfinished folder. */
wp_status wp_commit_claim(const char *directory, uint64_t lowest, uint64_t *commit, wp_path *folder,
                          wp_error *error);

/* Commits an unfinished folder, whose data files are synced, under the name `final`. If it fails,
 * nothing is committed and the folder is removed as far as the disk allows. */
wp_status wp_commit_publish(const char *folder, const char *final, const wp_buffer *manifest,
                            wp_error *error);

/* Removes Waypost's files from a marked folder, then the folder. WP_EXISTS if others remain. */
wp_status wp_commit_discard(const char *folder, wp_error *error);

/* Whether a file in a checkpoint's folder is Waypost's, or the user's. Without a `summary`, a data
 * file is told by its name alone. */
wp_status wp_commit_owns(const char *folder, const wp_summary *summary, const char *name,
                         bool *owns, wp_error *error);

/* Renames `from`, or creates a folder if that is NULL, under the first free name for users' files:
 * "STEM.files", "STEM.files-2" and so on. */
wp_status wp_commit_name_leftover(const char *stem, int stem_size, const char *from,
                                  wp_path *leftover, wp_error *error);

/* Files of the user's survive, in a folder whose name is then written to `leftover`. `summary` is
 * NULL for a save that was not finished. */
wp_status wp_commit_delete(const char *folder, const wp_summary *summary, wp_path *leftover,
                           wp_error *error);

/* Removes what killed writers left in a run, and counts it. The caller holds a real lock. It goes
 * on past a failure and returns the first, which need stop no run. In a mirror's folder, it also
 * makes one journal of the segments. */
wp_status wp_commit_sweep(const char *directory, size_t *swept, wp_error *error);

#endif
