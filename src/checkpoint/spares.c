/* Linked checkpoints share a file's fate. So where several that stay have the same bytes, and the
 * program cannot supply those, one of them gets a copy of its own: the spare. It passes from
 * checkpoint to checkpoint as they are deleted, and so is written only once. */
#include "base/error.h"
#include "checkpoint/chunks.h"
#include "checkpoint/rebuild.h"
#include "checkpoint/retire.h"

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
    holder leaving; /* a spare in a checkpoint that is to be deleted */
    bool has_spare;
} content;

static const wp_file_size *file_of(holder one) {
    return &one.checkpoint->files[one.file];
}

static wp_status path_of(holder one, wp_path *out, wp_error *error) {
    return wp_path_join(out, one.checkpoint->about.path, file_of(one)->name, error);
}

static void count_holder(content *same, holder one) {
    bool stays = one.checkpoint->about.keep;
    if (!same->newest.checkpoint) {
        same->newest = stays ? one : same->newest;
    } else if (file_of(one)->inode != file_of(same->newest)->inode) {
        same->has_spare = same->has_spare || stays;
        same->leaving = one;
    } else if (stays && !same->second.checkpoint) {
        same->second = one;
    }
}

/* The spare has not been read since it was last passed on. */
static wp_status pass_on(holder leaving, const wp_data_file *data, const char *temporary,
                         wp_progress *progress, wp_error *error) {
    wp_data_file named = *data;
    wp_path path;
    named.name = file_of(leaving)->name;
    WP_TRY(wp_data_file_verify(leaving.checkpoint->about.path, &named, progress, error));
    WP_TRY(path_of(leaving, &path, error));
    WP_TRY(wp_path_remove(temporary, error));
    return wp_path_link(path.text, temporary, error);
}

static wp_status give_spare(const content *same, const char *directory, wp_progress *progress,
                            wp_error *error) {
    wp_status status = WP_OK;
    wp_manifest manifest;
    wp_path path;
    wp_path temporary;
    uint64_t free_bytes = 0;
    WP_CHECK(wp_manifest_open(same->second.checkpoint->about.path, &manifest, error));
    WP_CHECK(path_of(same->second, &path, error));
    WP_CHECK(wp_rebuild_path(&temporary, directory, 0, error));
    const wp_data_file *data = &manifest.files[same->second.file];
    if (!same->leaving.checkpoint ||
        pass_on(same->leaving, data, temporary.text, progress, NULL) != WP_OK) {
        WP_CHECK(wp_folder_free_bytes(directory, &free_bytes, error));
        /* The next save matters more. */
        if (free_bytes < data->size_bytes + same->newest.checkpoint->about.new_bytes) {
            WP_CHECK(WP_FAIL_SYSTEM(error, ENOSPC, "copy", path.text));
        }
        WP_CHECK(wp_rebuild(data, &(wp_rebuild_sources){&path, 1, NULL}, temporary.text, progress,
                            error));
    }
    status = wp_rebuild_install(temporary.text, path.text, error);
done:
    wp_manifest_free(&manifest);
    return status;
}

wp_status wp_keep_spares(const wp_catalog *catalog, const char *directory, wp_progress *progress,
                         wp_error *error) {
    wp_status status = WP_OK;
    wp_table by_digest = {0};
    content *contents = NULL;
    size_t capacity = 0;
    for (size_t i = catalog->count; i-- > 0;) {
        const wp_summary *checkpoint = wp_catalog_summary(catalog, i);
        for (size_t f = 0; !checkpoint->about.damage && f < checkpoint->file_count; f++) {
            const wp_file_size *file = &checkpoint->files[f];
            size_t next = by_digest.count;
            size_t known = WP_ABSENT;
            if (file->has_digest) {
                WP_CHECK(WP_RESERVE(contents, capacity, next + 1, error));
                contents[next] = (content){0};
                WP_CHECK(wp_table_add(&by_digest, &file->digest, sizeof file->digest, next, &known,
                                      error));
                count_holder(&contents[wp_min(next, known)], (holder){checkpoint, f});
            }
        }
    }
    for (size_t i = 0; contents && i < by_digest.count; i++) {
        const content *same = &contents[i];
        if (same->second.checkpoint && !same->has_spare && !file_of(same->newest)->supplied) {
            wp_status outcome =
                give_spare(same, directory, progress, status == WP_OK ? error : NULL);
            status = status == WP_OK ? outcome : status;
        }
    }
done:
    wp_table_free(&by_digest);
    free(contents);
    return status;
}
