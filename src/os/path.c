#include "os/path.h"

#include "base/checked.h"
#include "base/error.h"
#include "base/table.h"
#include "os/sys.h"

#include <errno.h>
#include <stdalign.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

wp_status wp_path_format(wp_path *path, wp_error *error, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int size = vsnprintf(path->text, sizeof path->text, format, arguments);
    va_end(arguments);
    if (size < 0 || (size_t)size >= sizeof path->text) {
        return WP_FAIL(error, WP_INVALID, "The path that starts %.200s is longer than %zu bytes.",
                       path->text, sizeof path->text - 1);
    }
    return WP_OK;
}

wp_status wp_path_join(wp_path *path, const char *folder, const char *name, wp_error *error) {
    return wp_path_format(path, error, "%s/%s", strcmp(folder, "/") == 0 ? "" : folder, name);
}

wp_status wp_path_clean(wp_path *path, const char *text, wp_error *error) {
    if (!text || !*text) {
        return WP_FAIL(error, WP_INVALID, "The path is empty.");
    }
    WP_TRY(wp_path_format(path, error, "%s", text));
    for (size_t size = strlen(text); size > 1 && path->text[size - 1] == '/'; size--) {
        path->text[size - 1] = '\0';
    }
    return WP_OK;
}

wp_status wp_path_absolute(wp_path *path, const char *text, wp_error *error) {
    WP_TRY(wp_path_clean(path, text, error));
    if (text[0] == '/') {
        return WP_OK;
    }
    wp_path relative = *path;
    wp_path here;
    if (!getcwd(here.text, sizeof here.text)) {
        return WP_FAIL_SYSTEM(error, errno, "find the working directory for", text);
    }
    const char *rest = relative.text + (strncmp(relative.text, "./", 2) == 0 ? 2 : 0);
    return strcmp(rest, ".") == 0 ? wp_path_clean(path, here.text, error)
                                  : wp_path_join(path, here.text, rest, error);
}

const char *wp_path_unless_url(const char *text) {
    if (!text || !strstr(text, "://")) {
        return text ? text : "";
    }
    return strncasecmp(text, "file://", strlen("file://")) == 0 ? text + strlen("file://") : NULL;
}

bool wp_path_starts_with_scheme(const char *path) {
    size_t size = strspn(path, "abcdefghijklmnopqrstuvwxyz0123456789+");
    return size > 1 && *path >= 'a' && strncmp(path + size, ":/", 2) == 0;
}

const char *wp_path_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

void wp_path_parent(wp_path *parent, const char *path) {
    int size = (int)(wp_path_name(path) - path);
    while (size > 1 && path[size - 1] == '/') {
        size--;
    }
    (void)wp_path_format(parent, NULL, "%.*s", size ? size : 1, size ? path : ".");
}

wp_status wp_path_inspect(const char *path, wp_path_facts *facts, wp_error *error) {
    struct stat found;
    *facts = (wp_path_facts){0};
    if (WP_RETRY(wp_sys->stat(path, &found, true)) != 0) {
        return errno == ENOENT || errno == ENOTDIR ? WP_OK
                                                   : WP_FAIL_SYSTEM(error, errno, "look at", path);
    }
    facts->kind = S_ISREG(found.st_mode)   ? WP_PATH_FILE
                  : S_ISDIR(found.st_mode) ? WP_PATH_FOLDER
                                           : WP_PATH_OTHER;
    facts->size_bytes = (uint64_t)found.st_size;
    facts->inode = found.st_ino;
    facts->modified_ns =
        (int64_t)((uint64_t)found.st_mtim.tv_sec * WP_SECOND_NS + (uint64_t)found.st_mtim.tv_nsec);
    return WP_OK;
}

wp_status wp_path_inspect_in(const char *folder, const char *name, wp_path_facts *facts,
                             wp_error *error) {
    wp_path path;
    WP_TRY(wp_path_join(&path, folder, name, error));
    return wp_path_inspect(path.text, facts, error);
}

bool wp_path_is_file(const char *path) {
    wp_path_facts facts;
    return wp_path_inspect(path, &facts, NULL) == WP_OK && facts.kind == WP_PATH_FILE;
}

bool wp_path_is_same(const char *a, const char *b) {
    struct stat first;
    struct stat second;
    return WP_RETRY(wp_sys->stat(a, &first, true)) == 0 &&
           WP_RETRY(wp_sys->stat(b, &second, true)) == 0 && first.st_dev == second.st_dev &&
           first.st_ino == second.st_ino;
}

bool wp_path_is_symlink(const char *path) {
    struct stat found;
    return wp_sys->stat(path, &found, false) == 0 && S_ISLNK(found.st_mode);
}

wp_status wp_path_explain_missing(const char *path, wp_error *error) {
    wp_path missing;
    wp_path parent;
    wp_path_facts facts = {0};
    if (strstr(path, "://")) {
        return WP_FAIL(error, WP_INVALID, "%s is a URL, but this needs a path on this machine.",
                       path);
    }
    WP_TRY(wp_path_clean(&parent, path, error));
    do {
        missing = parent;
        wp_path_parent(&parent, missing.text);
        WP_TRY(wp_path_inspect(parent.text, &facts, error));
    } while (facts.kind == WP_PATH_MISSING && strcmp(parent.text, missing.text) != 0);

    wp_error_set(error, WP_NOT_FOUND, "%s does not exist.", path);
    const char *name = wp_path_name(missing.text);
    wp_folder_names beside = {0};
    if (facts.kind != WP_PATH_FOLDER) {
        wp_error_append(error, " %s is not a folder.", parent.text);
    } else if (wp_path_is_symlink(missing.text)) {
        wp_error_append(error, " %s is a link that leads nowhere.", missing.text);
    } else if (wp_path_starts_with_scheme(path) && name == missing.text) {
        wp_error_append(error, " Python's Path drops a slash from a URL, so give a URL as text.");
    } else if (wp_folder_list(parent.text, &beside, NULL) == WP_OK) {
        const char *likely = wp_word_suggest(name, beside.names, beside.count);
        const char *rest = path + strlen(missing.text);
        if (likely) {
            wp_error_append(error, " Did you mean %.*s%s%s?", (int)(name - missing.text),
                            missing.text, likely, rest);
        } else if (rest[strspn(rest, "/")]) {
            wp_error_append(error, " There is no folder %s.", missing.text);
        }
    }
    wp_folder_names_free(&beside);
    if (error) {
        error->system_error = ENOENT;
    }
    return WP_NOT_FOUND;
}

bool wp_system_lacks_feature(int number) {
    return number == EINVAL || number == ENOSYS || number == EOPNOTSUPP;
}

wp_status wp_path_rename(const char *from, const char *to, wp_error *error) {
    int result = WP_RETRY(wp_sys->rename(from, to, 0));
    return result == 0 ? WP_OK : WP_FAIL_SYSTEM(error, errno, "rename", from);
}

wp_status wp_path_rename_new(const char *from, const char *to, wp_error *error) {
    int result = WP_RETRY(wp_sys->rename(from, to, RENAME_NOREPLACE));
    if (result == 0) {
        return WP_OK;
    }
    if (wp_system_lacks_feature(errno)) {
        wp_path_facts facts;
        WP_TRY(wp_path_inspect(to, &facts, error));
        if (facts.kind == WP_PATH_MISSING) {
            return wp_path_rename(from, to, error);
        }
    } else if (errno != EEXIST) {
        return WP_FAIL_SYSTEM(error, errno, "rename", from);
    }
    return WP_FAIL(error, WP_EXISTS, "%s already exists.", to);
}

wp_status wp_path_move(const char *folder, const char *name, const char *to_folder,
                       wp_error *error) {
    wp_path from;
    wp_path to;
    WP_TRY(wp_path_join(&from, folder, name, error));
    WP_TRY(wp_path_join(&to, to_folder, name, error));
    return wp_path_rename_new(from.text, to.text, error);
}

wp_status wp_path_exchange(const char *a, const char *b, wp_error *error) {
    int result = WP_RETRY(wp_sys->rename(a, b, RENAME_EXCHANGE));
    if (result != 0 && wp_system_lacks_feature(errno)) {
        return WP_FAIL(error, WP_UNSUPPORTED, "The file system cannot swap %s and %s.", a, b);
    }
    return result == 0 ? WP_OK : WP_FAIL_SYSTEM(error, errno, "replace", b);
}

wp_status wp_path_link(const char *from, const char *to, wp_error *error) {
    int result = WP_RETRY(wp_sys->link(from, to));
    return result == 0 ? WP_OK : WP_FAIL_SYSTEM(error, errno, "link", to);
}

wp_status wp_path_remove(const char *path, wp_error *error) {
    int result = WP_RETRY(wp_sys->unlink(path));
    return result == 0 || errno == ENOENT ? WP_OK : WP_FAIL_SYSTEM(error, errno, "remove", path);
}

wp_status wp_path_remove_in(const char *folder, const char *name, wp_error *error) {
    wp_path path;
    WP_TRY(wp_path_join(&path, folder, name, error));
    return wp_path_remove(path.text, error);
}

wp_status wp_folder_create(const char *path, wp_error *error) {
    int result = WP_RETRY(wp_sys->mkdir(path));
    if (result != 0 && errno == EEXIST) {
        return WP_FAIL(error, WP_EXISTS, "%s already exists.", path);
    }
    return result == 0 ? WP_OK : WP_FAIL_SYSTEM(error, errno, "create", path);
}

wp_status wp_folder_ensure(const char *path, wp_error *error) {
    wp_path_facts facts;
    WP_TRY(wp_path_inspect(path, &facts, error));
    if (facts.kind == WP_PATH_FOLDER) {
        return WP_OK;
    }
    if (facts.kind != WP_PATH_MISSING) {
        (void)wp_error_system(error, ENOTDIR, "create a folder at", path);
        wp_error_append(error, " A file has that name.");
        if (error) {
            error->status = WP_STORAGE;
        }
        return WP_STORAGE;
    }
    wp_path parent;
    wp_path_parent(&parent, path);
    if (strcmp(parent.text, path) != 0) {
        WP_TRY(wp_folder_ensure(parent.text, error));
    }
    wp_status status = wp_folder_create(path, error);
    return status == WP_OK || status == WP_EXISTS ? wp_folder_sync(parent.text, error) : status;
}

static wp_status open_folder(const char *path, int *fd, wp_error *error) {
    *fd = WP_RETRY(wp_sys->open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC, 0));
    return *fd >= 0 ? WP_OK : WP_FAIL_SYSTEM(error, errno, "open the folder", path);
}

wp_status wp_folder_sync(const char *path, wp_error *error) {
    int fd = -1;
    WP_TRY(open_folder(path, &fd, error));
    int result = WP_RETRY(wp_sys->fsync(fd));
    /* Some network and FUSE file systems have no way to sync a folder. */
    wp_status status = result == 0 || wp_system_lacks_feature(errno)
                           ? WP_OK
                           : WP_FAIL_SYSTEM(error, errno, "sync the folder", path);
    wp_sys->close(fd);
    return status;
}

wp_status wp_folder_remove(const char *path, wp_error *error) {
    int result = WP_RETRY(wp_sys->rmdir(path));
    if (result != 0 && (errno == ENOTEMPTY || errno == EEXIST)) {
        return WP_FAIL(error, WP_EXISTS, "%s is not empty.", path);
    }
    return result == 0 || errno == ENOENT ? WP_OK : WP_FAIL_SYSTEM(error, errno, "remove", path);
}

wp_status wp_folder_free_bytes(const char *path, uint64_t *free_bytes, wp_error *error) {
    struct statvfs facts;
    int result = WP_RETRY(wp_sys->statvfs(path, &facts));
    if (result != 0) {
        return WP_FAIL_SYSTEM(error, errno, "measure the free space of", path);
    }
    /* A file system that reports no size at all, as bucket mounts do, has no known limit. */
    *free_bytes = facts.f_blocks ? (uint64_t)facts.f_bavail * facts.f_frsize : UINT64_MAX;
    return WP_OK;
}

static wp_status add_names(wp_folder_names *out, const char *records, size_t size, uint64_t lowest,
                           wp_error *error) {
    for (size_t at = 0; at < size;) {
        const struct dirent64 *record = (const void *)(records + at);
        const char *name = records + at + offsetof(struct dirent64, d_name);
        at += record->d_reclen;
        if (strcmp(name, ".") != 0 && strcmp(name, "..") != 0 &&
            (!lowest || strtoull(name, NULL, 10) >= lowest)) {
            WP_TRY(WP_RESERVE(out->names, out->capacity, out->count + 1, error));
            WP_TRY(wp_arena_keep(&out->arena, name, &out->names[out->count], error));
            out->count++;
        }
    }
    return WP_OK;
}

wp_status wp_folder_list(const char *path, wp_folder_names *out, wp_error *error) {
    return wp_folder_list_from(path, 0, out, error);
}

wp_status wp_folder_list_from(const char *path, uint64_t lowest, wp_folder_names *out,
                              wp_error *error) {
    alignas(struct dirent64) char records[32 * WP_KIB];
    int fd = -1;
    ssize_t size = 0;
    wp_status status = WP_OK;
    *out = (wp_folder_names){0};
    WP_TRY(open_folder(path, &fd, error));
    do {
        size = WP_RETRY(wp_sys->read_folder(fd, records, sizeof records));
        status = size < 0 ? WP_FAIL_SYSTEM(error, errno, "list", path)
                          : add_names(out, records, (size_t)size, lowest, error);
    } while (status == WP_OK && size > 0);
    wp_sys->close(fd);
    if (status == WP_OK && out->count) {
        qsort((void *)out->names, out->count, sizeof *out->names, wp_compare_names);
    }
    return status;
}

void wp_folder_names_free(wp_folder_names *names) {
    free((void *)names->names);
    wp_arena_free(&names->arena);
    *names = (wp_folder_names){0};
}
