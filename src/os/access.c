#include "os/path.h"

#include "base/checked.h"
#include "base/error.h"
#include "os/sys.h"

#include <errno.h>
#include <sys/xattr.h>
#include <unistd.h>

#define ACL_NAME "system.posix_acl_access"

/* A mode of 0 says that nothing is there. */
static wp_status look_at(const char *path, struct stat *facts, wp_error *error) {
    *facts = (struct stat){0};
    int result = WP_RETRY(wp_sys->stat(path, facts, true));
    return result == 0 || errno == ENOENT ? WP_OK : WP_FAIL_SYSTEM(error, errno, "look at", path);
}

/* A file system with no modes of its own, such as FAT or a mounted bucket, has none to keep. */
static wp_status set_mode(const char *path, mode_t mode, wp_error *error) {
    return chmod(path, mode) == 0 || errno == EPERM || errno == ENOSYS || errno == EOPNOTSUPP
               ? WP_OK
               : WP_FAIL_SYSTEM(error, errno, "set the mode of", path);
}

static bool copy_acl(const char *old, const char *path) {
    char acl[4 * WP_KIB];
    ssize_t size = getxattr(old, ACL_NAME, acl, sizeof acl);
    if (size < 0 && errno != ERANGE) {
        (void)removexattr(path, ACL_NAME);
        return true;
    }
    return size >= 0 && setxattr(path, ACL_NAME, acl, (size_t)size, 0) == 0;
}

static wp_status copy_access(const char *old, const struct stat *facts, const char *path,
                             wp_error *error) {
    mode_t mode = facts->st_mode & (S_ISDIR(facts->st_mode) ? ALLPERMS : ACCESSPERMS);
    bool same_group = chown(path, facts->st_uid, facts->st_gid) == 0 ||
                      chown(path, (uid_t)-1, facts->st_gid) == 0;
    /* Where the group's rights would go to other people, they get what everyone has. */
    if (!same_group || !copy_acl(old, path)) {
        mode &= ~(mode_t)S_IRWXG | (mode & S_IRWXO) << 3U;
    }
    return set_mode(path, mode, error);
}

/* The file that stands for those in a folder, with the rights that they all give. */
static wp_status find_strictest(const char *folder, wp_path *strictest, struct stat *out,
                                wp_error *error) {
    wp_status status = WP_OK;
    wp_folder_names list;
    *out = (struct stat){0};
    WP_CHECK(wp_folder_list(folder, &list, error));
    for (size_t i = 0; i < list.count; i++) {
        wp_path path;
        struct stat facts;
        WP_CHECK(wp_path_join(&path, folder, list.names[i], error));
        WP_CHECK(look_at(path.text, &facts, error));
        facts.st_mode &= out->st_mode ? out->st_mode : facts.st_mode;
        if (S_ISREG(facts.st_mode) && facts.st_mode != out->st_mode) {
            *strictest = path;
            *out = facts;
        }
    }
done:
    wp_folder_names_free(&list);
    return status;
}

static wp_status inherit_in_folder(const char *old, const char *folder, wp_error *error) {
    wp_path strictest;
    struct stat facts;
    wp_folder_names list = {0};
    wp_status status = WP_OK;
    WP_TRY(find_strictest(old, &strictest, &facts, error));
    WP_CHECK(facts.st_mode ? wp_folder_list(folder, &list, error) : WP_OK);
    for (size_t i = 0; i < list.count; i++) {
        wp_path path;
        wp_path namesake;
        struct stat own;
        WP_CHECK(wp_path_join(&path, folder, list.names[i], error));
        WP_CHECK(wp_path_join(&namesake, old, list.names[i], error));
        WP_CHECK(look_at(namesake.text, &own, error));
        WP_CHECK(S_ISREG(own.st_mode) ? copy_access(namesake.text, &own, path.text, error)
                                      : copy_access(strictest.text, &facts, path.text, error));
    }
done:
    wp_folder_names_free(&list);
    return status;
}

wp_status wp_access_hide(const char *old, const char *folder, wp_error *error) {
    struct stat facts;
    WP_TRY(look_at(old, &facts, error));
    return facts.st_mode ? set_mode(folder, S_IRWXU | (facts.st_mode & S_ISGID), error) : WP_OK;
}

wp_status wp_access_inherit(const char *old, const char *replacement, wp_error *error) {
    struct stat facts;
    WP_TRY(look_at(old, &facts, error));
    WP_TRY(S_ISDIR(facts.st_mode) ? inherit_in_folder(old, replacement, error) : WP_OK);
    return facts.st_mode ? copy_access(old, &facts, replacement, error) : WP_OK;
}
