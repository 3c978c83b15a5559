#include "store/store.h"

#include "base/error.h"

#include <strings.h>

/* The first also takes any other URL, and says what is wrong with it. */
static const struct {
    const char *scheme;
    __typeof__(wp_store_open) *open;
} back_ends[] = {
    {"s3://", wp_bucket_open},
};

wp_status wp_store_open(const char *url, wp_say_fn say, void *context, wp_store_folder *run,
                        wp_error *error) {
    size_t i = WP_COUNT(back_ends) - 1;
    while (i > 0 && strncasecmp(url, back_ends[i].scheme, strlen(back_ends[i].scheme)) != 0) {
        i--;
    }
    return back_ends[i].open(url, say, context, run, error);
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
