/* A bucket's objects are named as a run's files are, so other tools can copy them too. */
#include "store/bucket.h"

#include "base/error.h"
#include "format/json.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct bucket {
    wp_store store;
    const wp_bucket_calls *calls;
    void *client;
} bucket;

/* An object's name below the prefix. Its folder's name is Waypost's or was checked by list_one, so
 * it fits. */
typedef struct key {
    char text[NAME_MAX + 1 + sizeof(wp_name)];
} key;

static const bucket *bucket_of(const wp_store_folder *folder) {
    return (const bucket *)folder->store;
}

#define CALL(folder, call, ...)                                                                    \
    bucket_of(folder)->calls->call(bucket_of(folder)->client, __VA_ARGS__)

static key key_of(const wp_store_folder *folder, const char *name) {
    key joined;
    (void)snprintf(joined.text, sizeof joined.text, "%s/%s", wp_path_name(folder->path), name);
    return joined;
}

static const wp_object *find(const wp_store_folder *folder, const char *name) {
    const wp_run_entry *entry = folder->listed;
    return entry ? wp_objects_find(entry->objects, entry->object_count, key_of(folder, name).text)
                 : NULL;
}

static bool is_checkpoint_file(const char *name) {
    return wp_is_data_file_name(name) || strcmp(name, WP_MANIFEST_NAME) == 0 ||
           strcmp(name, WP_NOTES_NAME) == 0;
}

/* Only the exact names that Waypost writes pass, so no key can lead outside a run folder. */
bool wp_bucket_parse_name(const char *name, wp_run_entry *entry) {
    size_t size = strcspn(name, "/");
    *entry = (wp_run_entry){.kind = WP_ENTRY_NAMED};
    if (!name[size] || size >= sizeof entry->name.text) {
        return false;
    }
    memcpy(entry->name.text, name, size);
    const char *file = name + size + 1;
    return wp_name_parse(entry->name.text, &entry->commit, &entry->step) &&
           is_checkpoint_file(file);
}

static wp_status group(const wp_objects *objects, wp_run_entries *out, wp_error *error) {
    wp_object *kept = wp_arena_allocate(&out->arena, objects->count + 1, sizeof *kept);
    out->items = calloc(objects->count + 1, sizeof *out->items);
    WP_TRY(kept && out->items ? WP_OK : WP_OUT_OF_MEMORY(error));
    wp_run_entry *last = NULL;
    for (size_t i = 0; i < objects->count; i++) {
        const wp_object *object = &objects->items[i];
        wp_run_entry parsed;
        if (!wp_bucket_parse_name(object->name, &parsed)) {
            continue;
        }
        if (!last || strcmp(last->name.text, parsed.name.text) != 0) {
            last = &out->items[out->count++];
            *last = parsed;
            last->objects = kept;
        }
        const wp_hash parts[] = {last->version, wp_hash_bytes(object->name, strlen(object->name)),
                                 wp_hash_bytes(object->tag, strlen(object->tag)),
                                 wp_hash_bytes(object->modified, strlen(object->modified))};
        last->version = wp_hash_bytes(parts, sizeof parts);
        last->object_count++;
        *kept++ = *object;
    }
    wp_run_entries_sort(out);
    return WP_OK;
}

static wp_status list(const wp_store_folder *run, wp_run_entries *out, wp_error *error) {
    wp_objects objects = {0};
    wp_status status = CALL(run, list, "", run->progress, &objects, error);
    *out = (wp_run_entries){.arena = objects.arena};
    status = status == WP_OK ? group(&objects, out, error) : status;
    free(objects.items);
    return status;
}

static wp_status list_one(const wp_store_folder *run, const char *name, wp_run_entries *out,
                          wp_error *error) {
    wp_status status = WP_OK;
    wp_objects objects = {0};
    key start = key_of(&(wp_store_folder){.path = name}, "");
    *out = (wp_run_entries){.items = calloc(1, sizeof *out->items)};
    WP_TRY(out->items ? WP_OK : WP_OUT_OF_MEMORY(error));
    WP_CHECK(strlen(name) > NAME_MAX ? WP_OK
                                     : CALL(run, list, start.text, run->progress, &objects, error));
    wp_object *kept = wp_arena_allocate(&objects.arena, objects.count + 1, sizeof *kept);
    WP_CHECK(kept ? WP_OK : WP_OUT_OF_MEMORY(error));
    size_t size = strlen(start.text);
    for (size_t i = 0; i < objects.count; i++) {
        const wp_object *object = &objects.items[i];
        if (strncmp(object->name, start.text, size) == 0 &&
            is_checkpoint_file(object->name + size)) {
            kept[out->items->object_count++] = *object;
            out->is_checkpoint = out->is_checkpoint || wp_is_data_file_name(object->name + size);
        }
    }
    out->items->objects = kept;
    out->count = out->items->object_count > 0;
done:
    out->arena = objects.arena;
    free(objects.items);
    return status;
}

static wp_status state(const wp_store_folder *folder, wp_commit_state *out, wp_error *error) {
    (void)error;
    *out = find(folder, WP_MANIFEST_NAME) ? WP_STATE_COMMITTED
           : folder->listed               ? WP_STATE_UNFINISHED
                                          : WP_STATE_GONE;
    return WP_OK;
}

static wp_status inspect(const wp_store_folder *folder, const char *name, wp_path_facts *out,
                         wp_error *error) {
    (void)error;
    const wp_object *object = find(folder, name);
    *out = object ? (wp_path_facts){WP_PATH_FILE, .size_bytes = object->size_bytes}
                  : (wp_path_facts){0};
    return WP_OK;
}

static wp_status require(const wp_store_folder *folder, const char *name, const wp_object **object,
                         wp_error *error) {
    *object = find(folder, name);
    return *object ? WP_OK : WP_FAIL(error, WP_NOT_FOUND, "%s has no %s.", folder->path, name);
}

static wp_status load(const wp_store_folder *folder, const char *name, uint64_t limit_bytes,
                      wp_buffer *out, wp_error *error) {
    const wp_object *object = NULL;
    WP_TRY(require(folder, name, &object, error));
    return object->size_bytes > limit_bytes
               ? WP_FAIL(error, WP_UNSUPPORTED, "%s/%s is far too large.", folder->path, name)
               : CALL(folder, get, object->name, folder->progress, out, error);
}

static wp_status read_range(const wp_store_folder *folder, const char *name, uint64_t offset,
                            void *data, size_t size, wp_error *error) {
    const wp_object *object = NULL;
    WP_TRY(require(folder, name, &object, error));
    if (!wp_within(offset, size, object->size_bytes)) {
        return WP_FAIL(error, WP_CORRUPT, "%s/%s is truncated.", folder->path, name);
    }
    return CALL(folder, read, object, offset, data, size, folder->progress, error);
}

/* Some buckets take only writes that cannot overwrite. */
static wp_status replace(const wp_store_folder *folder, const char *name, wp_compose_fn compose,
                         const void *context, wp_error *error) {
    wp_status status = WP_OK;
    const key full = key_of(folder, name);
    wp_buffer text = {0};
    WP_CHECK(compose(context, &text, error));
    status = find(folder, name)
                 ? WP_EXISTS
                 : CALL(folder, put, full.text, &text, true, folder->progress, error);
    if (status == WP_EXISTS) {
        status = CALL(folder, put, full.text, &text, false, folder->progress, error);
    }
done:
    wp_buffer_free(&text);
    return status;
}

static wp_status put_small(const wp_store_folder *run, const char *name, const wp_buffer *content,
                           wp_error *error) {
    return CALL(run, put, name, content, false, run->progress, error);
}

static wp_status get_small(const wp_store_folder *run, const char *name, wp_buffer *out,
                           wp_error *error) {
    return CALL(run, get, name, run->progress, out, error);
}

static wp_status delete_data(void *context, size_t index, void *scratch, wp_error *error) {
    (void)scratch;
    const wp_store_folder *folder = context;
    const wp_object *object = &folder->listed->objects[index];
    return wp_is_data_file_name(wp_path_name(object->name))
               ? CALL(folder, remove, object->name, folder->progress, error)
               : WP_OK;
}

/* Another tool may have copied a user's notes.json here with the rest of the folder. */
static wp_status delete_notes(const wp_store_folder *folder, const wp_object *notes,
                              wp_path *leftover, wp_error *error) {
    char head[WP_ENVELOPE_HEAD_BYTES];
    size_t size = wp_min(notes->size_bytes, sizeof head);
    wp_status status = read_range(folder, WP_NOTES_NAME, 0, head, size, error);
    if (status != WP_OK) {
        return status == WP_NOT_FOUND ? WP_OK : status;
    }
    return wp_envelope_resembles(head, size)
               ? CALL(folder, remove, notes->name, folder->progress, error)
               : wp_path_format(leftover, error, "%s", folder->path);
}

/* A writer may have committed what the listing shows unfinished. */
static wp_status has_new_commit(const wp_store_folder *folder, bool *out, wp_error *error) {
    wp_objects now = {0};
    wp_status status = CALL(folder, list, key_of(folder, "").text, folder->progress, &now, error);
    *out = status == WP_OK &&
           wp_objects_find(now.items, now.count, key_of(folder, WP_MANIFEST_NAME).text);
    wp_objects_free(&now);
    return status;
}

static wp_status remove_folder(const wp_store_folder *folder, const wp_summary *summary,
                               wp_path *leftover, wp_error *error) {
    (void)summary;
    const wp_object *manifest = find(folder, WP_MANIFEST_NAME);
    const wp_object *notes = find(folder, WP_NOTES_NAME);
    bool committed = false;
    *leftover->text = '\0';
    WP_TRY(folder->listed && !manifest ? has_new_commit(folder, &committed, error) : WP_OK);
    if (committed) {
        return wp_path_format(leftover, error, "%s", folder->path);
    }
    WP_TRY(manifest ? CALL(folder, remove, manifest->name, folder->progress, error) : WP_OK);
    WP_TRY(notes ? delete_notes(folder, notes, leftover, error) : WP_OK);
    return wp_parallel_waiting(&(wp_work){delete_data, (void *)folder,
                                          folder->listed ? folder->listed->object_count : 0,
                                          folder->store->connections, 0, folder->progress},
                               error);
}

/* Data files with no manifest may be a live writer's, and are left to the upload. */
static wp_status clear_place(const wp_store_folder *folder, wp_error *error) {
    const wp_object *notes = find(folder, WP_NOTES_NAME);
    if (find(folder, WP_MANIFEST_NAME)) {
        return remove_folder(folder, NULL, &(wp_path){""}, error);
    }
    return notes ? delete_notes(folder, notes, &(wp_path){""}, error) : WP_OK;
}

/* An object that was written after its manifest need not be what the manifest says. */
static const wp_object *find_trusted(const wp_store_folder *folder, const char *name) {
    const wp_object *object = name ? find(folder, name) : NULL;
    const wp_object *manifest = object ? find(folder, WP_MANIFEST_NAME) : NULL;
    return manifest && strcmp(object->modified, manifest->modified) <= 0 ? object : NULL;
}

static wp_status put(const wp_store_folder *to, const wp_file_copies *copies, wp_path *draft,
                     uint64_t *moved_bytes, wp_error *error) {
    wp_status status = WP_OK;
    wp_upload *uploads = calloc(copies->count + 1, sizeof *uploads);
    WP_TRY(uploads ? WP_OK : WP_OUT_OF_MEMORY(error));
    for (size_t i = 0; i < copies->count; i++) {
        const wp_file_copy *file = &copies->files[i];
        uploads[i] =
            (wp_upload){file->name, file->size_bytes, find_trusted(copies->earlier, file->equal)};
    }
    WP_CHECK(wp_path_format(draft, error, "%s", to->path));
    WP_CHECK(copies->is_share ? WP_OK : clear_place(to, error));
    WP_CHECK(CALL(to, upload, copies->from->path, wp_path_name(to->path), uploads, copies->count,
                  to->progress, moved_bytes, error));
done:
    free(uploads);
    return status;
}

/* Lists the checkpoint into `now`. Its data must be there, and as in `before` unless that is NULL.
 */
static wp_status check_data(const wp_store_folder *to, const wp_summary *summary,
                            const wp_objects *before, wp_objects *now, bool *changed,
                            wp_error *error) {
    WP_TRY(CALL(to, list, key_of(to, "").text, to->progress, now, error));
    for (size_t i = 0; i < summary->file_count; i++) {
        const key name = key_of(to, summary->files[i].name);
        const wp_object *is = wp_objects_find(now->items, now->count, name.text);
        const wp_object *was =
            before ? wp_objects_find(before->items, before->count, name.text) : is;
        *changed = !is || !was || is->size_bytes != summary->files[i].size_bytes ||
                   strcmp(is->tag, was->tag) != 0;
        if (*changed) {
            return WP_FAIL(error, WP_STORAGE,
                           "%s was not committed: its %s vanished or changed meanwhile. Another "
                           "process may be uploading there.",
                           to->path, summary->files[i].name);
        }
    }
    return WP_OK;
}

/* Data files that a killed upload left, and that the manifest does not name. */
static void delete_strays(const wp_store_folder *to, const wp_summary *summary,
                          const wp_objects *there) {
    for (size_t i = 0; to->listed && i < there->count; i++) {
        const char *name = there->items[i].name;
        bool stray = wp_is_data_file_name(wp_path_name(name)) &&
                     strcmp(name, key_of(to, wp_path_name(name)).text) == 0;
        for (size_t k = 0; stray && k < summary->file_count; k++) {
            stray = strcmp(summary->files[k].name, wp_path_name(name)) != 0;
        }
        if (stray) {
            (void)CALL(to, remove, name, to->progress, NULL);
        }
    }
}

/* No condition on the manifest can cover the data. So it is taken back if another writer replaced
 * any while it was on its way. */
static wp_status commit(const wp_store_folder *to, const char *draft, const wp_buffer *manifest,
                        wp_path *aside, wp_error *error) {
    (void)draft;
    *aside->text = '\0';
    wp_status status = WP_OK;
    const key name = key_of(to, WP_MANIFEST_NAME);
    wp_arena arena = {0};
    wp_summary summary;
    wp_objects before = {0};
    wp_objects after = {0};
    bool changed = false;
    WP_CHECK(wp_summary_read(manifest->data, manifest->size, to->path, &arena, &summary, error));
    WP_CHECK(check_data(to, &summary, NULL, &before, &changed, error));
    WP_CHECK(CALL(to, put, name.text, manifest, true, to->progress, error));
    status = check_data(to, &summary, &before, &after, &changed, error);
    if (changed) {
        (void)CALL(to, remove, name.text, to->progress, NULL);
    } else if (status == WP_OK) {
        delete_strays(to, &summary, &after);
    }
done:
    wp_objects_free(&before);
    wp_objects_free(&after);
    wp_arena_free(&arena);
    return status;
}

static wp_status sweep(const wp_store_folder *run, uint64_t up_to, wp_error *error) {
    return CALL(run, sweep, up_to, run->progress, error);
}

static void close_bucket(const wp_store *store) {
    const bucket *opened = (const bucket *)store;
    opened->calls->close(opened->client);
    free((void *)store);
}

wp_status wp_bucket_open(const wp_bucket_calls *calls, void *client, const char *url,
                         int connections, wp_store_folder *run, wp_error *error) {
    bucket *opened = malloc(sizeof *opened);
    if (!opened) {
        calls->close(client);
        return WP_OUT_OF_MEMORY(error);
    }
    *opened = (bucket){{.connections = connections,
                        .list = list,
                        .list_one = list_one,
                        .state = state,
                        .inspect = inspect,
                        .load = load,
                        .read = read_range,
                        .replace = replace,
                        .put_small = put_small,
                        .get_small = get_small,
                        .put = put,
                        .commit = commit,
                        .remove = remove_folder,
                        .sweep = sweep,
                        .close = close_bucket},
                       calls,
                       client};
    *run = (wp_store_folder){&opened->store, .path = url};
    return WP_OK;
}
