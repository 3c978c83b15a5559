
#include "base/error.h"
#include "checkpoint/chunks.h"
#include "checkpoint/rebuild.h"
#include "policy/retention.h"

#include <errno.h>
#include <stdlib.h>

typedef struct holder {
    const wp_summary *checkpoint; /* NULL for none */
    size_t file;
} holder;

/* The files that have one digest. */
typedef struct content {
    holder newest; /* of those that stay */
    holder second;
    holder spare; /* the oldest with another inode */
    bool spare_stays;
} content;

static const wp_file_size *file_of(holder one) {
    return &one.checkpoint->files[one.file];
}

static wp_status path_of(holder one, wp_path *out, wp_error *error) {
    return wp_path_join(out, one.checkpoint->about.path, file_of(one)->name, error);
}

static void count_holder(content *same, holder one) {
    bool stays = one.checkpoint->about.keep && !wp_is_due_for_trimming(&one.checkpoint->about);
    if (!same->newest.checkpoint) {
        same->newest = stays ? one : same->newest;
    } else if (file_of(one)->inode != file_of(same->newest)->inode) {
        same->spare_stays = same->spare_stays || stays;
        same->spare = one;
    } else if (stays && !same->second.checkpoint) {
        same->second = one;
    }
}

/* A copy may have rotted since it was last read. */
static wp_status link_verified(holder source, const wp_data_file *data, const char *temporary,
                               wp_progress *progress, wp_error *error) {
    wp_data_file named = *data;
    wp_path path;
    named.name = file_of(source)->name;
    WP_TRY(wp_data_file_verify(source.checkpoint->about.path, &named, progress, error));
    WP_TRY(path_of(source, &path, error));
    WP_TRY(wp_path_remove(temporary, error));
    return wp_path_link(path.text, temporary, error);
}

/* Makes the target's file a link to the source's. Failing that, it becomes a copy of its own, if
 * `next_save_bytes` are given and stay free. */
static wp_status replace_file(holder target, holder source, const uint64_t *next_save_bytes,
                              const char *directory, wp_progress *progress, wp_error *error) {
    wp_status status = WP_OK;
    wp_manifest manifest;
    wp_path path;
    wp_path temporary;
    uint64_t free_bytes = 0;
    WP_CHECK(wp_manifest_open(target.checkpoint->about.path, 0, &manifest, error));
    WP_CHECK(path_of(target, &path, error));
    WP_CHECK(wp_rebuild_path(&temporary, directory, 0, error));
    const wp_data_file *data = &manifest.files[target.file];
    status = source.checkpoint ? link_verified(source, data, temporary.text, progress, NULL)
                               : WP_NOT_FOUND;
    if (status != WP_OK && next_save_bytes) {
        WP_CHECK(wp_folder_free_bytes(directory, &free_bytes, error));
        if (free_bytes < data->size_bytes + *next_save_bytes) {
            WP_CHECK(WP_FAIL_SYSTEM(error, ENOSPC, "copy", path.text));
        }
        status = wp_rebuild(data, &(wp_rebuild_sources){.files = &path, .file_count = 1},
                            temporary.text, progress, error);
    }
    status = status == WP_OK ? wp_rebuild_install(temporary.text, path.text, error) : status;
done:
    wp_manifest_free(&manifest);
    return status;
}

/* Free `*out` whatever the result. */
static wp_status group_by_content(const wp_catalog *catalog, content **out, size_t *count,
                                  wp_error *error) {
    wp_status status = WP_OK;
    wp_table by_digest = {0};
    size_t capacity = 0;
    for (size_t i = catalog->count; i-- > 0;) {
        const wp_summary *checkpoint = wp_catalog_summary(catalog, i);
        for (size_t f = 0; !checkpoint->about.damage && f < checkpoint->file_count; f++) {
            const wp_file_size *file = &checkpoint->files[f];
            size_t known = WP_ABSENT;
            if (file->has_digest && file->inode) {
                WP_CHECK(WP_RESERVE(*out, capacity, *count + 1, error));
                (*out)[*count] = (content){0};
                WP_CHECK(wp_table_add(&by_digest, &file->digest, sizeof file->digest, *count,
                                      &known, error));
                count_holder(&(*out)[known == WP_ABSENT ? (*count)++ : known],
                             (holder){checkpoint, f});
            }
        }
    }
done:
    wp_table_free(&by_digest);
    return status;
}

wp_status wp_keep_spares(const wp_catalog *catalog, const char *directory, wp_progress *progress,
                         wp_error *error) {
    content *contents = NULL;
    size_t count = 0;
    wp_status grouped = group_by_content(catalog, &contents, &count, error);
    wp_status status = grouped;
    for (size_t i = 0; grouped == WP_OK && i < count; i++) {
        const content *same = &contents[i];
        if (same->second.checkpoint && !same->spare_stays && !file_of(same->newest)->supplied) {
            wp_status outcome =
                replace_file(same->second, same->spare, &same->newest.checkpoint->about.new_bytes,
                             directory, progress, status == WP_OK ? error : NULL);
            status = status == WP_OK ? outcome : status;
        }
    }
    free(contents);
    return status;
}

bool wp_drop_spares(const wp_catalog *catalog, const char *directory, uint64_t lacking_bytes) {
    content *contents = NULL;
    size_t count = 0;
    uint64_t spare_bytes = 0;
    uint64_t freed_bytes = 0;
    bool grouped = group_by_content(catalog, &contents, &count, NULL) == WP_OK;
    for (size_t i = 0; grouped && i < count; i++) {
        spare_bytes += contents[i].spare.checkpoint ? file_of(contents[i].spare)->size_bytes : 0;
    }
    for (size_t i = 0; spare_bytes >= lacking_bytes && freed_bytes < lacking_bytes && i < count;
         i++) {
        if (contents[i].spare.checkpoint &&
            replace_file(contents[i].spare, contents[i].newest, NULL, directory, &(wp_progress){0},
                         NULL) == WP_OK) {
            freed_bytes += file_of(contents[i].spare)->size_bytes;
        }
    }
    free(contents);
    return freed_bytes > 0;
}
