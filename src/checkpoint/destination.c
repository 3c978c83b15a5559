/* Where a command may write: anywhere but in a checkpoint, whose files never change. */

#include "base/error.h"
#include "checkpoint/catalog.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* Only a folder with a manifest is listed, as those above a path may be huge. They may also be
 * other people's, with another tool's manifest that only they can read. */
static wp_status identify(const char *folder, wp_place *place, wp_error *error) {
    wp_path_facts manifest;
    wp_error problem;
    WP_TRY(wp_path_inspect_in(folder, WP_MANIFEST_NAME, &manifest, error));
    bool fine = manifest.kind != WP_PATH_FILE ||
                wp_place_identify(folder, place, &problem) == WP_OK ||
                problem.system_error == EACCES;
    return fine ? WP_OK : wp_error_copy(error, &problem);
}

static wp_status check_folders_from(wp_path folder, const char *path, wp_error *error) {
    wp_status status = WP_OK;
    for (wp_path below = {""}; strcmp(below.text, folder.text) != 0;) {
        wp_place place = WP_PLACE_OTHER;
        WP_CHECK(identify(folder.text, &place, error));
        if (place == WP_PLACE_CHECKPOINT) {
            WP_CHECK(WP_FAIL(error, WP_EXISTS,
                             "That would change the checkpoint %s. Choose a path outside it.",
                             folder.text));
        }
        below = folder;
        wp_path_parent(&folder, below.text);
    }
    return WP_OK;
done:
    wp_error_prepend(error, "Nothing was written to %s. ", path);
    return status;
}

/* Where `folder` will be once its missing parts are created. Each is checked on the way, since
 * ".." can lead out of one and into a checkpoint. */
static wp_status resolve(const char *folder, const char *path, wp_path *out, wp_error *error) {
    wp_path parent;
    wp_path_parent(&parent, folder);
    if (realpath(folder, out->text)) {
        return WP_OK;
    }
    if (strcmp(parent.text, folder) == 0) {
        return wp_path_clean(out, folder, error);
    }
    WP_TRY(resolve(parent.text, path, out, error));
    WP_TRY(check_folders_from(*out, path, error));
    parent = *out;
    const char *name = wp_path_name(folder);
    if (strcmp(name, "..") == 0) {
        wp_path_parent(out, parent.text);
    } else if (strcmp(name, ".") != 0) {
        wp_path joined;
        WP_TRY(wp_path_join(&joined, parent.text, name, error));
        if (!realpath(joined.text, out->text)) {
            *out = joined;
        }
    }
    return WP_OK;
}

/* It would become a new folder such as "s3:" in the working directory. */
static wp_status refuse_url(const char *path, wp_error *error) {
    wp_path here;
    wp_path first;
    wp_path_facts facts;
    size_t size = wp_path_absolute(&here, ".", NULL) == WP_OK ? strlen(here.text) : 0;
    bool is_below = size && strncmp(path, here.text, size) == 0 && path[size - (size == 1)] == '/';
    const char *given = is_below ? path + size + (size > 1) : path;
    if (!wp_path_starts_with_scheme(given)) {
        return WP_OK;
    }
    WP_TRY(wp_path_format(&first, error, "%.*s", (int)strcspn(given, "/"), given));
    WP_TRY(wp_path_inspect(first.text, &facts, error));
    return facts.kind == WP_PATH_FOLDER
               ? WP_OK
               : WP_FAIL(
                     error, WP_INVALID,
                     "Nothing was written to %s: that is a URL%s. Write to a folder. To upload, "
                     "give a run a mirror, or push it.",
                     given,
                     strstr(given, "://")
                         ? ""
                         : " from which Python's Path or the like dropped a slash");
}

wp_status wp_destination_check(const char *path, bool as_folder, wp_error *error) {
    wp_path parent;
    wp_path real;
    wp_place place = WP_PLACE_OTHER;
    WP_TRY(refuse_url(path, error));
    wp_path_parent(&parent, path);
    WP_TRY(resolve(parent.text, path, &real, error));
    if (wp_has_checkpoint_name(path)) {
        WP_TRY(wp_place_identify(real.text, &place, error));
    }
    /* A resume would take it for the run's own, and its step for the number of steps done. */
    if (place == WP_PLACE_RUN) {
        return WP_FAIL(error, WP_EXISTS,
                       "%s names a checkpoint of a run, and only the run writes those. Save to "
                       "another path, and start a new run from it.",
                       path);
    }
    WP_TRY(as_folder ? resolve(path, path, &real, error) : WP_OK);
    return check_folders_from(real, path, error);
}
