#include "checkpoint/tidy.h"

#include "base/error.h"
#include "policy/retention.h"
#include "s3/crew.h"

#include <stdio.h>

/* Writes the notes that would result, or nothing if they are what the folder has. */
static wp_status merge_notes(const wp_remote_facts *facts, const wp_notes *change, wp_buffer *text,
                             wp_error *error) {
    wp_status status = WP_OK;
    wp_arena arena = {0};
    wp_buffer before = {0};
    wp_notes notes = facts->notes_unreadable ? (wp_notes){0} : facts->notes;
    WP_CHECK(wp_notes_write(&notes, &before, error));
    WP_CHECK(wp_notes_merge(&notes, change, &arena, error));
    WP_CHECK(wp_notes_write(&notes, text, error));
    if (strcmp(wp_buffer_string(text), wp_buffer_string(&before)) == 0) {
        wp_buffer_truncate(text, 0);
    }
done:
    wp_buffer_free(&before);
    wp_arena_free(&arena);
    return status;
}

static wp_status store_notes(const wp_remote *remote, wp_remote_folder *folder,
                             const wp_buffer *text, const wp_watch *watch, wp_error *error) {
    wp_object_name name = wp_remote_name(folder->name.text, WP_NOTES_NAME);
    wp_remote_facts *facts = folder->facts;
    WP_TRY(wp_s3_put(remote->s3, name.text, text, watch, error));
    facts->notes_unreadable = false;
    return wp_notes_read(text->data, text->size, name.text, &facts->arena, &facts->notes, error);
}

wp_status wp_tidy_note(const wp_remote *remote, wp_remote_folder *folder, const wp_notes *change,
                       const wp_watch *watch, wp_error *error) {
    wp_buffer text = {0};
    wp_status status = merge_notes(folder->facts, change, &text, error);
    if (status == WP_OK && text.size) {
        status = store_notes(remote, folder, &text, watch, error);
    }
    wp_buffer_free(&text);
    return status;
}

static wp_status carry_notes(const wp_remote *remote, wp_remote_folder *folder,
                             const char *directory, const wp_watch *watch, wp_error *error) {
    wp_path path;
    wp_notes notes;
    wp_arena arena = {0};
    wp_buffer text = {0};
    WP_TRY(wp_path_join(&path, directory, folder->name.text, error));
    wp_status status = wp_notes_load(path.text, &arena, &notes, error);
    if (status != WP_OK || (!notes.sets_pin && !notes.metric_count)) {
        status = status == WP_CORRUPT ? WP_OK : status;
        goto done;
    }
    notes.damage = NULL; /* it is the local copy's */
    WP_CHECK(wp_remote_describe(remote, folder, watch, error));
    if (folder->manifest) {
        WP_CHECK(merge_notes(folder->facts, &notes, &text, error));
    }
    if (text.size && wp_remote_has_twin(folder, directory)) {
        status = store_notes(remote, folder, &text, watch, error);
    }
done:
    wp_buffer_free(&text);
    wp_arena_free(&arena);
    return status;
}

wp_status wp_tidy_notes(wp_remote *remote, const char *directory, const wp_watch *watch,
                        wp_error *error) {
    for (size_t i = 0; i < remote->count; i++) {
        if (remote->folders[i].manifest) {
            WP_TRY(carry_notes(remote, &remote->folders[i], directory, watch, error));
        }
    }
    return WP_OK;
}

typedef struct deletion {
    wp_s3 *s3;
    const wp_object *objects;
    const wp_object *already_gone;
} deletion;

static wp_status delete_task(void *context, size_t index, const wp_watch *watch,
                             uint64_t *moved_bytes, wp_error *error) {
    const deletion *work = context;
    const wp_object *object = &work->objects[index];
    *moved_bytes = 0;
    return object == work->already_gone ? WP_OK
                                        : wp_s3_delete(work->s3, object->name, watch, error);
}

wp_status wp_tidy_delete(const wp_remote *remote, wp_remote_folder *folder, wp_watch *watch,
                         wp_error *error) {
    deletion work = {remote->s3, folder->objects, wp_remote_object(folder, WP_MANIFEST_NAME)};
    if (work.already_gone) {
        WP_TRY(wp_s3_delete(remote->s3, work.already_gone->name, watch, error));
    }
    folder->manifest = NULL;
    WP_TRY(wp_crew_run(wp_s3_connections(remote->s3), folder->object_count, delete_task, &work,
                       watch, error));
    folder->object_count = 0;
    return WP_OK;
}

wp_status wp_tidy_retire(wp_remote *remote, const wp_keep *keep, const wp_remote_folder *whole,
                         wp_watch *watch, wp_error *error) {
    wp_status status = WP_OK;
    wp_catalog catalog = {0};
    /* With no rule, only a checkpoint that was saved again at the same step can go. */
    bool has_rule = keep->last || keep->every_ns || keep->every_steps || keep->best_count;
    WP_CHECK(wp_remote_catalog(remote, has_rule ? NULL : &whole->step, watch, &catalog, error));
    WP_CHECK(wp_retention_decide(keep, catalog.items, catalog.count, &catalog.arena, error));
    for (size_t i = 0; i < catalog.count; i++) {
        const wp_checkpoint *checkpoint = catalog.items[i];
        if (!checkpoint->keep && checkpoint->commit < whole->commit) {
            wp_remote_folder *folder = wp_remote_find(remote, wp_path_name(checkpoint->path));
            WP_CHECK(wp_tidy_delete(remote, folder, watch, error));
            wp_remote_say(remote, WP_INFO, "Deleted %s: %s.", checkpoint->path, checkpoint->reason);
        }
    }
done:
    wp_catalog_free(&catalog);
    return status;
}

static bool is_abandoned(const wp_object *upload, uint64_t whole) {
    wp_name folder;
    uint64_t commit = 0;
    int64_t step = 0;
    size_t size = strcspn(upload->name, "/");
    (void)snprintf(folder.text, sizeof folder.text, "%.*s", (int)size, upload->name);
    return upload->name[size] && wp_name_parse(folder.text, &commit, &step) && commit <= whole &&
           wp_is_data_file_name(upload->name + size + 1);
}

wp_status wp_tidy_sweep(wp_remote *remote, uint64_t whole, wp_watch *watch, wp_error *error) {
    for (size_t i = 0; i < remote->count && remote->folders[i].commit <= whole; i++) {
        wp_remote_folder *folder = &remote->folders[i];
        if (!folder->manifest && folder->object_count) {
            WP_TRY(wp_tidy_delete(remote, folder, watch, error));
            wp_remote_say(remote, WP_INFO, "Deleted %s/%s, which had no manifest.",
                          wp_remote_url(remote), folder->name.text);
        }
    }
    wp_objects uploads = {0};
    wp_status status = wp_s3_list_uploads(remote->s3, watch, &uploads, error);
    for (size_t i = 0; status == WP_OK && i < uploads.count; i++) {
        const wp_object *upload = &uploads.items[i];
        if (is_abandoned(upload, whole)) {
            status = wp_s3_abort(remote->s3, upload->name, upload->tag, watch, error);
        }
    }
    wp_objects_free(&uploads);
    return status;
}
