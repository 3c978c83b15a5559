/* This machine's file system as a store. The invariants behind its commits are in commit.h. */
#include "base/error.h"
#include "os/file.h"
#include "os/path.h"
#include "store/commit.h"
#include "store/store.h"

#include <stdlib.h>

#define PART_BYTES (16 * WP_MIB)

static wp_status list(const wp_store_folder *run, wp_run_entries *out, wp_error *error) {
    return wp_run_entries_list(run->path, out, error);
}

static wp_status state(const wp_store_folder *folder, wp_commit_state *out, wp_error *error) {
    return wp_commit_state_find(folder->path, out, error);
}

static wp_status inspect(const wp_store_folder *folder, const char *name, wp_path_facts *out,
                         wp_error *error) {
    return wp_path_inspect_in(folder->path, name, out, error);
}

static wp_status load(const wp_store_folder *folder, const char *name, uint64_t limit_bytes,
                      wp_buffer *out, wp_error *error) {
    wp_path path;
    WP_TRY(wp_path_join(&path, folder->path, name, error));
    return wp_file_load(path.text, limit_bytes, out, error);
}

static wp_status read_range(const wp_store_folder *folder, const char *name, uint64_t offset,
                            void *data, size_t size, wp_error *error) {
    wp_path path;
    wp_file file;
    WP_TRY(wp_path_join(&path, folder->path, name, error));
    WP_TRY(wp_file_open(&file, path.text, error));
    wp_status status = wp_file_read(&file, offset, data, size, error);
    wp_file_close(&file);
    return status;
}

/* The draft of the new content is also the lock, and renaming it into place releases it. */
static wp_status replace(const wp_store_folder *folder, const char *name, wp_compose_fn compose,
                         const void *context, wp_error *error) {
    wp_status status = WP_OK;
    wp_path draft;
    wp_path final;
    wp_lock *lock = NULL;
    wp_buffer text = {0};
    WP_TRY(wp_path_join(&final, folder->path, name, error));
    WP_TRY(wp_path_format(&draft, error, "%s" WP_UNFINISHED, final.text));
    WP_TRY(wp_lock_wait(draft.text, &lock, error));
    WP_CHECK(compose(context, &text, error));
    WP_CHECK(wp_access_inherit(final.text, draft.text, error));
    WP_CHECK(wp_lock_store(lock, text.data, text.size, error));
    WP_CHECK(wp_path_rename(draft.text, final.text, error));
done:
    if (status != WP_OK) {
        (void)wp_path_remove(draft.text, NULL);
    }
    wp_lock_release(lock);
    wp_buffer_free(&text);
    return status == WP_OK ? wp_folder_sync(folder->path, error) : status;
}

typedef struct part {
    const wp_file_copy *file;
    uint64_t offset;
} part;

typedef struct filling {
    const wp_store_folder *from;
    const char *draft;
    wp_progress *progress;
    part *parts;
    size_t count;
    size_t capacity;
} filling;

/* Each part opens the file for itself, so however many files there are, few are open at a time. */
static wp_status fill_part(void *context, size_t index, void *scratch, wp_error *error) {
    const filling *job = context;
    const part *piece = &job->parts[index];
    size_t size = wp_min(PART_BYTES, piece->file->size_bytes - piece->offset);
    wp_path path;
    wp_file file;
    WP_TRY(
        job->from->store->read(job->from, piece->file->name, piece->offset, scratch, size, error));
    WP_TRY(wp_path_join(&path, job->draft, piece->file->name, error));
    WP_TRY(wp_file_open_shared(&file, path.text, error));
    wp_status status = wp_file_write(&file, piece->offset, scratch, size, error);
    status = status == WP_OK ? wp_file_finish(&file, error) : status;
    wp_file_close(&file);
    job->progress->done_bytes += size;
    return status;
}

static wp_status link_or_create(filling *job, const wp_store_folder *earlier,
                                const wp_file_copy *file, uint64_t *moved_bytes, wp_error *error) {
    wp_path path;
    wp_path equal;
    wp_file created;
    WP_TRY(wp_path_join(&path, job->draft, file->name, error));
    if (file->equal && file->size_bytes >= WP_LINK_FROM_BYTES &&
        wp_path_join(&equal, earlier->path, file->equal, NULL) == WP_OK &&
        wp_path_link(equal.text, path.text, NULL) == WP_OK) {
        job->progress->done_bytes += file->size_bytes;
        return WP_OK;
    }
    for (uint64_t offset = 0; offset < file->size_bytes; offset += PART_BYTES) {
        WP_TRY(WP_RESERVE(job->parts, job->capacity, job->count + 1, error));
        job->parts[job->count++] = (part){file, offset};
    }
    *moved_bytes += file->size_bytes;
    WP_TRY(wp_file_create(&created, path.text, error));
    wp_status status = wp_file_reserve(&created, file->size_bytes, error);
    wp_file_close(&created);
    return status;
}

static wp_status put(const wp_store_folder *to, const wp_file_copies *copies, wp_path *draft,
                     uint64_t *moved_bytes, wp_error *error) {
    wp_status status = WP_OK;
    filling job = {copies->from, draft->text, .progress = to->progress};
    wp_path run;
    wp_path unfinished;
    uint64_t number = 0;
    (void)wp_name_parse(wp_path_name(to->path), &number, &(int64_t){0});
    wp_path_parent(&run, to->path);
    WP_TRY(wp_path_join(&unfinished, run.text, wp_name_unfinished(number).text, error));
    WP_TRY(wp_folder_create(unfinished.text, error));
    *draft = unfinished;
    *moved_bytes = 0;
    for (size_t i = 0; i < copies->count; i++) {
        WP_CHECK(link_or_create(&job, copies->earlier, &copies->files[i], moved_bytes, error));
    }
    status =
        wp_parallel_waiting(&(wp_work){fill_part, &job, job.count, copies->from->store->connections,
                                       wp_min(PART_BYTES, *moved_bytes), to->progress},
                            error);
done:
    free(job.parts);
    return status;
}

static wp_status commit(const wp_store_folder *to, const char *draft, const wp_buffer *manifest,
                        wp_path *aside, wp_error *error) {
    wp_path_facts in_the_way;
    wp_path name = {""};
    WP_TRY(wp_path_inspect(to->path, &in_the_way, error));
    wp_status status = in_the_way.kind == WP_PATH_MISSING ? WP_OK : WP_EXISTS;
    for (int i = 1; status == WP_EXISTS; i++) {
        WP_TRY(wp_path_format(&name, error, "%s.damaged-%d", to->path, i));
        status = wp_path_rename_new(to->path, name.text, error);
    }
    WP_TRY(status);
    *aside = name;
    return wp_commit_publish(draft, to->path, manifest, error);
}

static void discard(const char *draft) {
    (void)wp_commit_discard(draft, NULL);
}

static wp_status remove_folder(const wp_store_folder *folder, const wp_summary *summary,
                               wp_path *leftover, wp_error *error) {
    return wp_commit_delete(folder->path, summary, leftover, error);
}

static wp_status sweep(const wp_store_folder *run, uint64_t up_to, wp_error *error) {
    (void)up_to;
    return wp_commit_sweep(run->path, &(size_t){0}, error);
}

const wp_store wp_folder_store = {.is_local = true,
                                  .connections = 4,
                                  .list = list,
                                  .state = state,
                                  .inspect = inspect,
                                  .load = load,
                                  .read = read_range,
                                  .replace = replace,
                                  .put = put,
                                  .commit = commit,
                                  .discard = discard,
                                  .remove = remove_folder,
                                  .sweep = sweep};
