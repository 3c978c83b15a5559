#include "store/store.h"

#include "base/error.h"
#include "store/bucket.h"

#include <strings.h>

#define SCHEME_LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789+"

static const wp_file_system *_Atomic registered;

wp_status wp_file_system_register(const wp_file_system *system, wp_error *error) {
    if (system && (system->struct_size != sizeof *system || !system->open || !system->serve ||
                   !system->close)) {
        return WP_FAIL(error, WP_INVALID, "A wp_file_system needs its size and all three calls.");
    }
    registered = system;
    return WP_OK;
}

static bool starts_with(const char *url, const char *start) {
    return strncasecmp(url, start, strlen(start)) == 0;
}

/* A URL goes into messages and listings. */
static bool may_hold_secret(const char *url) {
    for (const char *host = strstr(url, "://"); host; host = strstr(host + 1, "://")) {
        const char *at = strchr(host, '@');
        const char *colon = host + 3 + strcspn(host + 3, ":/");
        if ((at && *colon == ':' && colon < at && colon[1] != ':') || strchr(host, '?')) {
            return true;
        }
    }
    return false;
}

static wp_status open_folder(const char *text, wp_say_fn say, void *context, wp_store_folder *run,
                             wp_error *error) {
    wp_path path;
    size_t scheme = strspn(text, SCHEME_LETTERS);
    if (scheme && starts_with(text + scheme, ":/")) {
        return WP_FAIL(error, WP_INVALID,
                       "That is neither a folder nor a URL, which would start with %.*s://. "
                       "Python's Path drops a slash, so give a URL as text.",
                       (int)scheme, text);
    }
    if (scheme && starts_with(text + scheme, "::")) {
        return WP_FAIL(error, WP_INVALID,
                       "%s is a chain that ends in no URL. For a folder, give its path alone.",
                       text);
    }
    WP_TRY(wp_path_absolute(&path, text, error));
    return wp_file_system_open(&wp_mounted_file_system, path.text, say, context, run, error);
}

/* A store's console shows such addresses. */
static const char *advise_on_web_address(const char *url) {
    if (strstr(url, ".core.windows.net")) {
        return "From Python, write abfs://container/prefix, and set AZURE_STORAGE_ACCOUNT_NAME.";
    }
    if (strstr(url, "storage.googleapis.com") || strstr(url, ".cloud.google.com")) {
        return "From Python, write gs://bucket/prefix.";
    }
    return "Write s3://bucket/prefix, and for a store other than AWS set AWS_ENDPOINT_URL.";
}

wp_status wp_store_open(const char *url, wp_say_fn say, void *context, wp_store_folder *run,
                        wp_error *error) {
    const wp_file_system *system = registered;
    if (!url || !*url) {
        return WP_FAIL(error, WP_INVALID, "An empty URL names no store.");
    }
    if (starts_with(url, "s3://")) {
        return wp_s3_store_open(url, say, context, run, error);
    }
    if (starts_with(url, "http://") || starts_with(url, "https://")) {
        return WP_FAIL(error, WP_INVALID, "%s is a web address. %s", url,
                       advise_on_web_address(url));
    }
    if (starts_with(url, "file://") || !strstr(url, "://")) {
        return open_folder(starts_with(url, "file://") ? url + strlen("file://") : url, say,
                           context, run, error);
    }
    if (may_hold_secret(url)) {
        return WP_FAIL(error, WP_INVALID,
                       "The URL holds a password or a query, which messages would show. Give those "
                       "in the store's own settings, such as fsspec's FSSPEC_* variables.");
    }
    if (!system) {
        return WP_FAIL(error, WP_INVALID,
                       "%s is neither a folder nor of the form s3://bucket/prefix. The Python "
                       "package reaches such URLs through fsspec. From here, mount the store as a "
                       "folder, or use its S3 interface with AWS_ENDPOINT_URL.",
                       url);
    }
    return wp_file_system_open(system, url, say, context, run, error);
}

wp_status wp_store_check_apart(const wp_store_folder *mirror, const char *directory,
                               wp_error *error) {
    const char *local = strstr(mirror->path, "local://");
    const char *path = local ? local + strlen("local://") : mirror->path;
    return (local || *path == '/') && wp_path_is_same(path, directory)
               ? WP_FAIL(error, WP_INVALID,
                         "%s is the run's own folder. A mirror needs another, on another disk.",
                         mirror->path)
               : WP_OK;
}

void wp_store_close(const wp_store *store) {
    if (store && store->close) {
        store->close(store);
    }
}

wp_status wp_url_split(const char *url, wp_path *run, wp_name *only, wp_error *error) {
    uint64_t commit = 0;
    int64_t step = 0;
    *only = (wp_name){0};
    WP_TRY(wp_path_clean(run, url, error));
    char *slash = strrchr(run->text, '/');
    if (slash && slash > run->text && slash[-1] != '/' &&
        wp_name_parse(slash + 1, &commit, &step)) {
        *only = wp_name_checkpoint(commit, step);
        *slash = '\0';
    }
    return WP_OK;
}
