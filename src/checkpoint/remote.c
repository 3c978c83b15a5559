#include "checkpoint/remote.h"

#include "base/error.h"
#include "s3/crew.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

void wp_remote_say(const wp_remote *remote, wp_level level, const char *format, ...) {
    if (remote->say) {
        char message[sizeof(wp_error)];
        va_list arguments;
        va_start(arguments, format);
        (void)vsnprintf(message, sizeof message, format, arguments);
        va_end(arguments);
        remote->say(remote->context, level, message);
    }
}

const char *wp_remote_url(const wp_remote *remote) {
    return wp_s3_location(remote->s3)->url;
}

wp_object_name wp_remote_name(const char *folder, const char *file) {
    wp_object_name name;
    (void)snprintf(name.text, sizeof name.text, "%s/%s", folder, file);
    return name;
}

wp_status wp_remote_split(const char *url, wp_path *run, wp_name *only, wp_error *error) {
    wp_location location;
    uint64_t commit = 0;
    int64_t step = 0;
    *only = (wp_name){0};
    WP_TRY(wp_location_parse(url, &location, error));
    if (*location.prefix && wp_name_parse(wp_path_name(location.url), &commit, &step)) {
        *only = wp_name_checkpoint(commit, step);
        *strrchr(location.url, '/') = '\0';
    }
    return wp_path_format(run, error, "%s", location.url);
}

/* Only the exact names that Waypost writes pass, so no key can lead outside a run folder. */
static bool parse_key(const char *name, wp_remote_folder *folder) {
    size_t size = strcspn(name, "/");
    *folder = (wp_remote_folder){0};
    if (!name[size] || size >= sizeof folder->name.text) {
        return false;
    }
    memcpy(folder->name.text, name, size);
    const char *file = name + size + 1;
    return wp_name_parse(folder->name.text, &folder->commit, &folder->step) &&
           (wp_is_data_file_name(file) || strcmp(file, WP_MANIFEST_NAME) == 0 ||
            strcmp(file, WP_NOTES_NAME) == 0);
}

static int compare_folders(const void *left, const void *right) {
    const wp_remote_folder *a = left;
    const wp_remote_folder *b = right;
    if (a->commit != b->commit) {
        return a->commit < b->commit ? -1 : 1;
    }
    return (a->step > b->step) - (a->step < b->step);
}

static int compare_with_name(const void *name, const void *object) {
    return strcmp(name, ((const wp_object *)object)->name);
}

const wp_object *wp_remote_object(const wp_remote_folder *folder, const char *file) {
    wp_object_name name = wp_remote_name(folder->name.text, file);
    return bsearch(name.text, folder->objects, folder->object_count, sizeof(wp_object),
                   compare_with_name);
}

wp_remote_folder *wp_remote_find(const wp_remote *remote, const char *name) {
    wp_remote_folder key = {0};
    return remote->count && wp_name_parse(name, &key.commit, &key.step)
               ? bsearch(&key, remote->folders, remote->count, sizeof key, compare_folders)
               : NULL;
}

wp_remote_folder *wp_remote_newest(const wp_remote *remote) {
    for (size_t i = remote->count; i > 0; i--) {
        if (remote->folders[i - 1].manifest) {
            return &remote->folders[i - 1];
        }
    }
    return NULL;
}

static void group(wp_remote *remote) {
    wp_objects *objects = &remote->objects;
    wp_remote_folder *last = NULL;
    size_t kept = 0;
    for (size_t i = 0; i < objects->count; i++) {
        wp_remote_folder parsed;
        if (!parse_key(objects->items[i].name, &parsed)) {
            continue;
        }
        objects->items[kept] = objects->items[i];
        if (!last || compare_folders(last, &parsed) != 0) {
            last = &remote->folders[remote->count++];
            *last = parsed;
            last->objects = &objects->items[kept];
        }
        last->object_count++;
        kept++;
    }
    objects->count = kept;
    qsort(remote->folders, remote->count, sizeof *remote->folders, compare_folders);
}

static wp_status take_fingerprint(wp_remote_folder *folder, wp_error *error) {
    wp_buffer text = {0};
    for (size_t i = 0; i < folder->object_count; i++) {
        const wp_object *object = &folder->objects[i];
        wp_buffer_printf(&text, "%s %s %s\n", object->name, object->tag, object->modified);
    }
    folder->fingerprint = wp_hash_bytes(wp_buffer_string(&text), text.size);
    wp_status status = wp_buffer_check(&text, error);
    wp_buffer_free(&text);
    return status;
}

wp_status wp_remote_refresh(wp_remote *remote, const wp_watch *watch, wp_error *error) {
    wp_objects listed = {0};
    wp_status status = wp_s3_list(remote->s3, "", watch, &listed, error);
    wp_remote next = {.objects = listed};
    WP_CHECK(status);
    next.folders = calloc(listed.count + 1, sizeof *next.folders);
    if (!next.folders) {
        WP_CHECK(WP_OUT_OF_MEMORY(error));
    }
    group(&next);
    for (size_t i = 0; i < next.count; i++) {
        wp_remote_folder *folder = &next.folders[i];
        wp_remote_folder *before = wp_remote_find(remote, folder->name.text);
        folder->manifest = wp_remote_object(folder, WP_MANIFEST_NAME);
        WP_CHECK(take_fingerprint(folder, error));
        if (before && wp_hash_equal(before->fingerprint, folder->fingerprint)) {
            folder->facts = before->facts;
            before->facts = NULL;
        }
    }
    wp_remote_free(remote);
    remote->objects = next.objects;
    remote->folders = next.folders;
    remote->count = next.count;
    return WP_OK;
done:
    wp_remote_free(&next);
    return status;
}

static void free_facts(wp_remote_facts *facts) {
    if (facts) {
        wp_arena_free(&facts->arena);
        free(facts);
    }
}

void wp_remote_free(wp_remote *remote) {
    for (size_t i = 0; i < remote->count; i++) {
        free_facts(remote->folders[i].facts);
    }
    free(remote->folders);
    wp_objects_free(&remote->objects);
    remote->folders = NULL;
    remote->count = 0;
}

/* Downloads a manifest or notes, and gives its URL. */
static wp_status get_text(const wp_remote *remote, const wp_object *object, uint64_t limit_bytes,
                          const wp_watch *watch, wp_path *label, wp_buffer *text, wp_error *error) {
    WP_TRY(wp_path_join(label, wp_remote_url(remote), object->name, error));
    if (object->size_bytes > limit_bytes) {
        return WP_FAIL(error, WP_CORRUPT, "%s is damaged: it is far too large.", label->text);
    }
    return wp_s3_get(remote->s3, object->name, watch, text, error);
}

wp_status wp_remote_manifest(const wp_remote *remote, const wp_remote_folder *folder,
                             const wp_watch *watch, wp_buffer *text, wp_manifest *manifest,
                             wp_error *error) {
    wp_path label;
    WP_TRY(get_text(remote, folder->manifest, WP_MANIFEST_LIMIT_BYTES, watch, &label, text, error));
    return wp_manifest_read(wp_buffer_string(text), text->size, label.text, 0, manifest, error);
}

static wp_status read_notes(const wp_remote *remote, const wp_remote_folder *folder,
                            const wp_watch *watch, wp_buffer *text, wp_remote_facts *facts,
                            wp_error *error) {
    wp_path label;
    const wp_object *object = wp_remote_object(folder, WP_NOTES_NAME);
    if (!object) {
        return WP_OK;
    }
    wp_status status = get_text(remote, object, WP_NOTES_LIMIT_BYTES, watch, &label, text, error);
    if (status == WP_OK) {
        status = wp_notes_read(wp_buffer_string(text), text->size, label.text, &facts->arena,
                               &facts->notes, error);
    }
    if (status != WP_CORRUPT) {
        return status;
    }
    /* The weights are still good, but a pin may be lost: as damage, it is never pruned. */
    facts->notes_unreadable = true;
    facts->notes = (wp_notes){.damage = wp_arena_text(&facts->arena, error->message)};
    return facts->notes.damage ? WP_OK : WP_OUT_OF_MEMORY(error);
}

static wp_status check_sizes(const wp_remote *remote, const wp_remote_folder *folder,
                             const wp_summary *summary, wp_error *error) {
    wp_path url;
    WP_TRY(wp_path_join(&url, wp_remote_url(remote), folder->name.text, error));
    for (size_t i = 0; i < summary->file_count; i++) {
        const wp_file_size *file = &summary->files[i];
        const wp_object *object = wp_remote_object(folder, file->name);
        if (!object) {
            return WP_FAIL(error, WP_CORRUPT, "%s is damaged: %s is missing.", url.text,
                           file->name);
        }
        WP_TRY(wp_checkpoint_check_size(url.text, file->name, object->size_bytes, file->size_bytes,
                                        error));
    }
    return WP_OK;
}

static wp_status read_facts(const wp_remote *remote, const wp_remote_folder *folder,
                            const wp_watch *watch, wp_remote_facts *facts, wp_error *error) {
    wp_status status = WP_OK;
    wp_path label;
    wp_buffer text = {0};
    wp_summary summary;
    WP_CHECK(
        get_text(remote, folder->manifest, WP_MANIFEST_LIMIT_BYTES, watch, &label, &text, error));
    WP_CHECK(wp_summary_read(wp_buffer_string(&text), text.size, label.text, &facts->arena,
                             &summary, error));
    facts->summary = summary;
    WP_CHECK(read_notes(remote, folder, watch, &text, facts, error));
    status = check_sizes(remote, folder, &summary, error);
done:
    wp_buffer_free(&text);
    return status;
}

wp_status wp_remote_set_damage(wp_remote_folder *folder, const wp_error *damage, wp_error *error) {
    const char *copy = wp_arena_text(&folder->facts->arena, damage->message);
    if (!copy) {
        return WP_OUT_OF_MEMORY(error);
    }
    folder->facts->status = damage->status;
    folder->facts->damage = copy;
    return WP_OK;
}

wp_status wp_remote_describe(const wp_remote *remote, wp_remote_folder *folder,
                             const wp_watch *watch, wp_error *error) {
    if (folder->facts || !folder->manifest) {
        return WP_OK;
    }
    folder->facts = calloc(1, sizeof *folder->facts);
    if (!folder->facts) {
        return WP_OUT_OF_MEMORY(error);
    }
    wp_error problem;
    wp_status status = read_facts(remote, folder, watch, folder->facts, &problem);
    if (status == WP_CORRUPT || status == WP_TOO_NEW) {
        status = wp_remote_set_damage(folder, &problem, &problem);
    }
    if (status == WP_OK) {
        return WP_OK;
    }
    free_facts(folder->facts);
    folder->facts = NULL;
    if (status == WP_NOT_FOUND) {
        folder->manifest = NULL;
        return WP_OK;
    }
    return wp_error_copy(error, &problem);
}

typedef struct selection {
    wp_remote *remote;
    const int64_t *step;
} selection;

static wp_status describe_task(void *context, size_t index, const wp_watch *watch,
                               uint64_t *moved_bytes, wp_error *error) {
    const selection *chosen = context;
    wp_remote_folder *folder = &chosen->remote->folders[index];
    *moved_bytes = 0;
    return !chosen->step || folder->step == *chosen->step
               ? wp_remote_describe(chosen->remote, folder, watch, error)
               : WP_OK;
}

/* The new entry borrows from the folder's facts. */
static wp_status add_to_catalog(const wp_remote *remote, const wp_remote_folder *folder,
                                wp_catalog *catalog, wp_error *error) {
    wp_summary *summary = NULL;
    wp_path url;
    WP_TRY(wp_path_join(&url, wp_remote_url(remote), folder->name.text, error));
    WP_TRY(wp_catalog_append(catalog, &summary, error));
    *summary = folder->facts->summary;
    wp_checkpoint *about = &summary->about;
    about->commit = folder->commit;
    about->step = summary->file_count ? about->step : folder->step;
    about->damage = folder->facts->damage;
    about->reason = "";
    about->path = wp_arena_text(&catalog->arena, url.text);
    if (!about->path) {
        return WP_OUT_OF_MEMORY(error);
    }
    return wp_notes_apply(about, &folder->facts->notes, &catalog->arena, error);
}

wp_status wp_remote_catalog(wp_remote *remote, const int64_t *step, wp_watch *watch,
                            wp_catalog *catalog, wp_error *error) {
    WP_TRY(wp_crew_run(wp_s3_connections(remote->s3), remote->count, describe_task,
                       &(selection){remote, step}, watch, error));
    for (size_t i = 0; i < remote->count; i++) {
        const wp_remote_folder *folder = &remote->folders[i];
        if (folder->manifest && (!step || folder->step == *step)) {
            WP_TRY(add_to_catalog(remote, folder, catalog, error));
        }
    }
    return WP_OK;
}

static bool is_zero(wp_hash hash) {
    return wp_hash_equal(hash, (wp_hash){0});
}

wp_hash wp_catalog_run(const wp_catalog *catalog) {
    wp_hash run = {0};
    for (size_t i = catalog->count; i > 0 && is_zero(run); i--) {
        run = wp_catalog_summary(catalog, i - 1)->run;
    }
    return run;
}

wp_status wp_remote_check_run(wp_remote *remote, wp_hash run, const char *directory,
                              const wp_watch *watch, wp_error *error) {
    for (size_t i = remote->count; i > 0 && !is_zero(run); i--) {
        wp_remote_folder *folder = &remote->folders[i - 1];
        WP_TRY(wp_remote_describe(remote, folder, watch, error));
        const wp_remote_facts *facts = folder->manifest ? folder->facts : NULL;
        if (facts && facts->status == WP_TOO_NEW) {
            return WP_FAIL(error, WP_TOO_NEW, "%s", facts->damage);
        }
        if (facts && wp_hash_equal(facts->summary.run, run)) {
            return WP_OK;
        }
        if (facts && !is_zero(facts->summary.run)) {
            return WP_FAIL(error, WP_EXISTS,
                           "%s holds another run than %s does; its newest checkpoint is %s. Give "
                           "each run its own prefix, or use an empty folder to go on from the "
                           "bucket's.",
                           wp_remote_url(remote), directory, folder->name.text);
        }
    }
    return WP_OK;
}

bool wp_remote_has_twin(const wp_remote_folder *folder, const char *directory) {
    wp_path path;
    wp_catalog local = {0};
    bool same = folder->facts && folder->facts->summary.file_count &&
                wp_path_join(&path, directory, folder->name.text, NULL) == WP_OK &&
                wp_catalog_add_checkpoint(&local, path.text, NULL) == WP_OK && local.count &&
                wp_hash_equal(wp_catalog_summary(&local, 0)->seal, folder->facts->summary.seal);
    wp_catalog_free(&local);
    return same;
}
