/* Paths and folders. A missing path gives WP_NOT_FOUND, and other failures WP_STORAGE. */
#ifndef WP_OS_PATH_H
#define WP_OS_PATH_H

#include "base/buffer.h"

typedef struct wp_path {
    char text[4096];
} wp_path;

wp_status wp_path_format(wp_path *path, wp_error *error, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
wp_status wp_path_join(wp_path *path, const char *folder, const char *name, wp_error *error);
/* Copies a user's path without its trailing slashes. An empty one is refused. */
wp_status wp_path_clean(wp_path *path, const char *text, wp_error *error);
/* The same, made absolute, so that it survives a change of the working directory. */
wp_status wp_path_absolute(wp_path *path, const char *text, wp_error *error);
/* The path that a user's text means, also as "file://" and a path. NULL for any other URL. */
const char *wp_path_unless_url(const char *text);
/* Whether a path starts as a URL does, or as one that has lost a slash: "s3:/". */
bool wp_path_starts_with_scheme(const char *path);
/* Both take a path with no trailing slash. The parent of a bare name is ".". */
void wp_path_parent(wp_path *parent, const char *path);
const char *wp_path_name(const char *path);

typedef enum wp_path_kind {
    WP_PATH_MISSING,
    WP_PATH_FILE,
    WP_PATH_FOLDER,
    WP_PATH_OTHER
} wp_path_kind;

typedef struct wp_path_facts {
    wp_path_kind kind;
    uint64_t size_bytes;
    uint64_t inode;
    int64_t modified_ns;
} wp_path_facts;

/* Follows symbolic links. A missing path is no error. */
wp_status wp_path_inspect(const char *path, wp_path_facts *facts, wp_error *error);
wp_status wp_path_inspect_in(const char *folder, const char *name, wp_path_facts *facts,
                             wp_error *error);
/* These are false for a path that cannot be looked at. */
bool wp_path_is_same(const char *a, const char *b);
bool wp_path_is_file(const char *path);
bool wp_path_is_symlink(const char *path);

/* WP_NOT_FOUND with the first part of `path` that is missing, and a likely spelling of it. */
wp_status wp_path_explain_missing(const char *path, wp_error *error);

/* Whether an errno says that the file system has no such call. */
bool wp_system_lacks_feature(int number);

wp_status wp_path_rename(const char *from, const char *to, wp_error *error);
/* WP_EXISTS if `to` is there. */
wp_status wp_path_rename_new(const char *from, const char *to, wp_error *error);
/* The same from one folder to another, under the same name. */
wp_status wp_path_move(const char *folder, const char *name, const char *to_folder,
                       wp_error *error);
/* WP_UNSUPPORTED on a file system that cannot swap two names atomically. */
wp_status wp_path_exchange(const char *a, const char *b, wp_error *error);
wp_status wp_path_link(const char *from, const char *to, wp_error *error);
/* Removes a file. One that is already gone is no error. */
wp_status wp_path_remove(const char *path, wp_error *error);
wp_status wp_path_remove_in(const char *folder, const char *name, wp_error *error);

/* WP_EXISTS if the name is taken. */
wp_status wp_folder_create(const char *path, wp_error *error);
/* Creates the folder and its parents where they are missing, durably. */
wp_status wp_folder_ensure(const char *path, wp_error *error);
wp_status wp_folder_sync(const char *path, wp_error *error);
/* WP_EXISTS if it is not empty. One that is already gone is no error. */
wp_status wp_folder_remove(const char *path, wp_error *error);
wp_status wp_folder_free_bytes(const char *path, uint64_t *free_bytes, wp_error *error);

typedef struct wp_folder_names {
    const char **names; /* sorted, without "." and ".." */
    size_t count;
    size_t capacity;
    wp_arena arena;
} wp_folder_names;

/* Free `out` whatever the result. */
wp_status wp_folder_list(const char *path, wp_folder_names *out, wp_error *error);
/* The same for the names that start with a number of at least `lowest`. 0 takes every name. */
wp_status wp_folder_list_from(const char *path, uint64_t lowest, wp_folder_names *out,
                              wp_error *error);
void wp_folder_names_free(wp_folder_names *names);

/* Who may use a file or folder: its mode, owner, group and access control list. What replaces one
 * must not be open to more people than it was. Both calls do nothing if `old` is not there. */

/* Keeps others out of a new folder while it is filled. */
wp_status wp_access_hide(const char *old, const char *folder, wp_error *error);

/* In a folder, a file with a new name gets only the rights that all the old files gave. */
wp_status wp_access_inherit(const char *old, const char *replacement, wp_error *error);

#endif
