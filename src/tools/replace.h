/* Replacing a file or a folder outside a run: whole, durably, and with the rights that it had.
 *
 * The new one is written as a draft beside the old one, under a lock and so under a fixed name.
 * Whoever next replaces the same path clears up after a kill. Files of the user's in an old
 * checkpoint move to what replaces it. */
#ifndef WP_TOOLS_REPLACE_H
#define WP_TOOLS_REPLACE_H

#include "os/file.h"
#include "os/lock.h"

#define WP_SHARD_INDEX "model.safetensors.index.json"

typedef struct wp_replacement {
    const char *final;
    wp_path path;
    wp_path parent;
    wp_path lock_path;
    wp_lock *lock;
    bool unfinished; /* `path` is to be thrown away */
} wp_replacement;

/* Locks `final`, which it borrows. If a writer died between two renames, the old folder comes back,
 * so look at `final` only after this. End the draft whatever the result. */
wp_status wp_replacement_begin(wp_replacement *draft, const char *final, wp_error *error);
void wp_replacement_end(wp_replacement *draft);

wp_status wp_replacement_new_file(wp_replacement *draft, wp_file *file, wp_error *error);
wp_status wp_replacement_new_folder(wp_replacement *draft, wp_error *error);

/* Both take a draft whose files are synced. Without `overwrite`, a taken path gives WP_EXISTS. */
wp_status wp_replace_file(wp_replacement *draft, bool overwrite, wp_error *error);
wp_status wp_replace_folder(wp_replacement *draft, bool overwrite, wp_error *error);
/* WP_EXISTS, with advice. */
wp_status wp_replace_refuse(const char *path, wp_error *error);

/* Whether a folder of safetensors shards has a file of this name. */
bool wp_is_shard_name(const char *name);

#endif
