#include "checkpoint/mirror_move.h"

#include "base/error.h"
#include "checkpoint/chunks.h"
#include "checkpoint/previous_files.h"
#include "checkpoint/tidy.h"
#include "s3/transfer.h"
#include "store/commit.h"

#include <stdlib.h>

/* The files of one checkpoint that are to cross the network. Starts as {0}. */
typedef struct consignment {
    wp_arena arena;
    wp_table by_digest; /* the files of an earlier checkpoint */
    wp_shipment *files;
    size_t count;
    size_t capacity;
    uint64_t size_bytes;
} consignment;

wp_status wp_parcel_load(wp_parcel *parcel, const char *directory, const char *name,
                         wp_error *error) {
    wp_path label;
    WP_TRY(wp_path_join(&parcel->folder, directory, name, error));
    WP_TRY(wp_manifest_load(parcel->folder.text, &label, &parcel->text, error));
    return wp_manifest_read(wp_buffer_string(&parcel->text), parcel->text.size, label.text, 0,
                            &parcel->manifest, error);
}

wp_status wp_parcel_verify(const wp_parcel *parcel, const wp_io *io, wp_error *error) {
    wp_file *files = calloc(parcel->manifest.file_count + 1, sizeof *files);
    wp_status status =
        files ? wp_chunks_verify(parcel->folder.text, &parcel->manifest, files, 0, 1, io, error)
              : WP_OUT_OF_MEMORY(error);
    free(files);
    return status;
}

void wp_parcel_free(wp_parcel *parcel) {
    wp_buffer_free(&parcel->text);
    wp_manifest_free(&parcel->manifest);
    *parcel = (wp_parcel){0};
}

static wp_status index_files(consignment *load, const wp_manifest *earlier, wp_error *error) {
    wp_hash *digests = wp_arena_allocate(&load->arena, earlier->file_count + 1, sizeof *digests);
    if (!digests) {
        return WP_OUT_OF_MEMORY(error);
    }
    for (size_t i = 0; i < earlier->file_count; i++) {
        WP_TRY(wp_data_file_digest(&earlier->files[i], earlier->summary.chunk_bytes, &digests[i],
                                   error));
        WP_TRY(wp_table_add(&load->by_digest, &digests[i], sizeof digests[i], i, NULL, error));
    }
    return WP_OK;
}

/* The earlier checkpoint's file with the same content, or WP_ABSENT. */
static wp_status find_equal(const consignment *load, const wp_manifest *manifest, size_t file,
                            size_t *equal, wp_error *error) {
    wp_hash digest;
    WP_TRY(
        wp_data_file_digest(&manifest->files[file], manifest->summary.chunk_bytes, &digest, error));
    *equal = wp_table_get(&load->by_digest, &digest, sizeof digest);
    return WP_OK;
}

static wp_status add_file(consignment *load, const char *name, const char *folder,
                          const wp_data_file *file, const wp_object *source, wp_error *error) {
    wp_path path;
    WP_TRY(wp_path_join(&path, folder, file->name, error));
    WP_TRY(WP_RESERVE(load->files, load->capacity, load->count + 1, error));
    wp_shipment *shipment = &load->files[load->count++];
    *shipment = (wp_shipment){wp_arena_text(&load->arena, wp_remote_name(name, file->name).text),
                              wp_arena_text(&load->arena, path.text), file->size_bytes, source};
    load->size_bytes += file->size_bytes;
    return shipment->name && shipment->path ? WP_OK : WP_OUT_OF_MEMORY(error);
}

static void consignment_free(consignment *load) {
    free(load->files);
    wp_table_free(&load->by_digest);
    wp_arena_free(&load->arena);
}

static bool is_sound(const wp_remote_folder *folder) {
    return folder->manifest && folder->facts->status == WP_OK &&
           (!folder->facts->notes.damage || folder->facts->notes_unreadable);
}

/* Invariant 2. A damaged copy of this very checkpoint is not whole, and is replaced. */
static wp_status check_vacancy(wp_remote *remote, const wp_parcel *parcel, const wp_watch *watch,
                               bool *present, wp_error *error) {
    const char *name = wp_path_name(parcel->folder.text);
    uint64_t commit = 0;
    int64_t step = 0;
    (void)wp_name_parse(name, &commit, &step);
    for (size_t i = 0; i < remote->count; i++) {
        wp_remote_folder *folder = &remote->folders[i];
        WP_TRY(folder->commit == commit ? wp_remote_describe(remote, folder, watch, error) : WP_OK);
        if (folder->commit != commit || !folder->manifest) {
            continue;
        }
        const wp_summary *there = &folder->facts->summary;
        if (!there->file_count) {
            return WP_FAIL(error, WP_EXISTS, "%s Delete it from the bucket to make way for %s.",
                           folder->facts->damage, parcel->folder.text);
        }
        if (!wp_hash_equal(there->seal, parcel->manifest.summary.seal)) {
            return WP_FAIL(error, WP_EXISTS,
                           "%s was not uploaded: %s/%s is a different checkpoint with the same "
                           "number, so the run was continued in two places.",
                           parcel->folder.text, wp_remote_url(remote), folder->name.text);
        }
        *present = is_sound(folder);
    }
    return WP_OK;
}

/* The newest sound checkpoint in the bucket, whose unchanged files the server can copy. */
static wp_status find_precedent(wp_remote *remote, const wp_watch *watch,
                                const wp_remote_folder **found, wp_parcel *precedent,
                                wp_error *error) {
    for (size_t i = remote->count; i > 0 && !*found; i--) {
        wp_remote_folder *folder = &remote->folders[i - 1];
        WP_TRY(wp_remote_describe(remote, folder, watch, error));
        *found = is_sound(folder) ? folder : NULL;
    }
    wp_status status = *found ? wp_remote_manifest(remote, *found, watch, &precedent->text,
                                                   &precedent->manifest, error)
                              : WP_OK;
    if (status == WP_CORRUPT || status == WP_NOT_FOUND) {
        *found = NULL;
        wp_parcel_free(precedent);
        return WP_OK;
    }
    return status;
}

/* An object that was written after its manifest need not be what the manifest says. */
static const wp_object *trusted_object(const wp_remote_folder *folder, const char *file) {
    const wp_object *object = wp_remote_object(folder, file);
    return object && strcmp(object->modified, folder->manifest->modified) <= 0 ? object : NULL;
}

static wp_status send_data(wp_remote *remote, const wp_parcel *parcel, wp_watch *watch,
                           wp_moved *moved, wp_error *error) {
    wp_status status = WP_OK;
    const wp_manifest *manifest = &parcel->manifest;
    const wp_remote_folder *earlier = NULL;
    wp_parcel precedent = {0};
    consignment load = {0};
    WP_CHECK(find_precedent(remote, watch, &earlier, &precedent, error));
    WP_CHECK(index_files(&load, &precedent.manifest, error));
    for (size_t i = 0; i < manifest->file_count; i++) {
        size_t equal = WP_ABSENT;
        WP_CHECK(find_equal(&load, manifest, i, &equal, error));
        const wp_object *source =
            earlier && equal != WP_ABSENT
                ? trusted_object(earlier, precedent.manifest.files[equal].name)
                : NULL;
        WP_CHECK(add_file(&load, wp_path_name(parcel->folder.text), parcel->folder.text,
                          &manifest->files[i], source, error));
    }
    watch->total_bytes = load.size_bytes;
    status =
        wp_transfer_upload(remote->s3, load.files, load.count, watch, &moved->moved_bytes, error);
done:
    consignment_free(&load);
    wp_parcel_free(&precedent);
    return status;
}

/* Writes the notes that go with a new copy, or nothing. Damage belongs to the old copy. */
static wp_status write_notes(wp_notes notes, wp_buffer *text, wp_error *error) {
    notes.damage = NULL;
    return notes.sets_pin || notes.metric_count ? wp_notes_write(&notes, text, error) : WP_OK;
}

/* They precede the manifest, so that a pinned checkpoint is never whole without its pin. */
static wp_status send_notes(const wp_remote *remote, const wp_parcel *parcel, const wp_watch *watch,
                            wp_error *error) {
    wp_arena arena = {0};
    wp_buffer text = {0};
    wp_notes notes;
    wp_object_name name = wp_remote_name(wp_path_name(parcel->folder.text), WP_NOTES_NAME);
    wp_status status = wp_notes_load(parcel->folder.text, &arena, &notes, error);
    if (status == WP_OK) {
        status = write_notes(notes, &text, error);
    } else if (status == WP_CORRUPT) {
        wp_remote_say(remote, WP_DAMAGE,
                      "%s/" WP_NOTES_NAME " is damaged, so the checkpoint is uploaded without it.",
                      parcel->folder.text);
        status = WP_OK;
    }
    if (status == WP_OK && text.size) {
        status = wp_s3_put(remote->s3, name.text, &text, watch, error);
    }
    wp_buffer_free(&text);
    wp_arena_free(&arena);
    return status;
}

/* Invariant 1. When a run and a push work side by side, each sweeps the older folders that have no
 * manifest, and may hit the other's upload. */
static wp_status check_arrival(wp_remote *remote, const wp_parcel *parcel, const wp_watch *watch,
                               wp_error *error) {
    WP_TRY(wp_remote_refresh(remote, watch, error));
    const wp_remote_folder *folder = wp_remote_find(remote, wp_path_name(parcel->folder.text));
    for (size_t i = 0; i < parcel->manifest.file_count; i++) {
        const char *file = parcel->manifest.files[i].name;
        if (!folder || !wp_remote_object(folder, file)) {
            return WP_FAIL(error, WP_STORAGE,
                           "%s was not uploaded: its %s vanished from %s meanwhile. Another "
                           "process may be uploading there.",
                           parcel->folder.text, file, wp_remote_url(remote));
        }
    }
    return WP_OK;
}

static wp_status confirm(wp_remote *remote, const wp_parcel *parcel, const wp_watch *watch,
                         wp_error *error) {
    bool present = false;
    WP_TRY(wp_remote_refresh(remote, watch, error));
    WP_TRY(check_vacancy(remote, parcel, watch, &present, error));
    return present ? WP_OK
                   : WP_FAIL(error, WP_STORAGE, "%s was uploaded, but %s does not list it whole.",
                             parcel->folder.text, wp_remote_url(remote));
}

/* Data files are overwritten anyway, so they need no right to delete. */
static wp_status clear_place(const wp_remote *remote, const char *name, wp_watch *watch,
                             wp_error *error) {
    wp_remote_folder *stale = wp_remote_find(remote, name);
    if (!stale) {
        return WP_OK;
    }
    wp_error problem;
    bool in_the_way = stale->manifest || wp_remote_object(stale, WP_NOTES_NAME);
    wp_status status = wp_tidy_delete(remote, stale, watch, &problem);
    return status == WP_OK || (status == WP_STORAGE && !in_the_way)
               ? WP_OK
               : wp_error_copy(error, &problem);
}

wp_status wp_mirror_upload(wp_remote *remote, const wp_parcel *parcel, const wp_io *io,
                           wp_moved *moved, wp_error *error) {
    const char *name = wp_path_name(parcel->folder.text);
    wp_watch watch = wp_watch_from(io);
    *moved = (wp_moved){.size_bytes = parcel->manifest.summary.about.size_bytes};
    WP_TRY(check_vacancy(remote, parcel, &watch, &moved->was_present, error));
    if (moved->was_present) {
        return WP_OK;
    }
    /* Otherwise a copy that rotted here could push the good ones out of the bucket. */
    WP_TRY(wp_parcel_verify(parcel, io, error));
    WP_TRY(clear_place(remote, name, &watch, error));
    WP_TRY(send_data(remote, parcel, &watch, moved, error));
    WP_TRY(check_arrival(remote, parcel, &watch, error));
    WP_TRY(send_notes(remote, parcel, &watch, error));
    WP_TRY(wp_s3_put_new(remote->s3, wp_remote_name(name, WP_MANIFEST_NAME).text, &parcel->text,
                         &watch, error));
    return confirm(remote, parcel, &watch, error);
}

static bool link_file(const wp_parcel *from, size_t index, const wp_parcel *to, const char *name) {
    const wp_data_file *file = &from->manifest.files[index];
    wp_path source;
    wp_path target;
    return file->size_bytes >= WP_LINK_FROM_BYTES &&
           wp_path_join(&source, from->folder.text, file->name, NULL) == WP_OK &&
           wp_path_join(&target, to->folder.text, name, NULL) == WP_OK &&
           wp_path_link(source.text, target.text, NULL) == WP_OK;
}

static wp_status receive_data(const wp_remote *remote, const wp_remote_folder *folder,
                              const wp_parcel *parcel, const wp_parcel *verified, wp_watch *watch,
                              wp_moved *moved, wp_error *error) {
    wp_status status = WP_OK;
    consignment load = {0};
    WP_CHECK(verified ? index_files(&load, &verified->manifest, error) : WP_OK);
    for (size_t i = 0; i < parcel->manifest.file_count; i++) {
        const wp_data_file *file = &parcel->manifest.files[i];
        size_t equal = WP_ABSENT;
        WP_CHECK(find_equal(&load, &parcel->manifest, i, &equal, error));
        if (!verified || equal == WP_ABSENT || !link_file(verified, equal, parcel, file->name)) {
            WP_CHECK(add_file(&load, folder->name.text, parcel->folder.text, file,
                              wp_remote_object(folder, file->name), error));
        }
    }
    watch->total_bytes = moved->moved_bytes = load.size_bytes;
    status = wp_transfer_download(remote->s3, load.files, load.count, watch, error);
done:
    consignment_free(&load);
    return status;
}

static wp_status receive_notes(const wp_remote *remote, const wp_remote_facts *facts,
                               const char *folder, wp_error *error) {
    wp_path path;
    wp_buffer text = {0};
    WP_TRY(wp_path_join(&path, folder, WP_NOTES_NAME, error));
    if (facts->notes_unreadable) {
        wp_remote_say(remote, WP_DAMAGE, "%s The checkpoint is downloaded without it.",
                      facts->notes.damage);
    }
    wp_status status = write_notes(facts->notes, &text, error);
    if (status == WP_OK && text.size) {
        status = wp_file_store(path.text, text.data, text.size, error);
    }
    wp_buffer_free(&text);
    return status;
}

static wp_status set_aside(const wp_remote *remote, const char *folder, wp_error *error) {
    wp_path_facts facts;
    wp_path aside;
    WP_TRY(wp_path_inspect(folder, &facts, error));
    if (facts.kind == WP_PATH_MISSING) {
        return WP_OK;
    }
    wp_status status = WP_EXISTS;
    for (int i = 1; status == WP_EXISTS; i++) {
        WP_TRY(wp_path_format(&aside, error, "%s.damaged-%d", folder, i));
        status = wp_path_rename_new(folder, aside.text, error);
    }
    if (status == WP_OK) {
        wp_remote_say(remote, WP_WARNING,
                      "The mirror's copy replaces %s. The damaged one is now %s.", folder,
                      aside.text);
    }
    return status;
}

/* Makes a message about the download's temporary folder name the bucket's copy instead. */
static wp_status blame_bucket(const wp_remote *remote, wp_remote_folder *folder,
                              const char *temporary, wp_error *problem) {
    size_t size = strlen(temporary);
    if (strncmp(problem->message, temporary, size) == 0) {
        memmove(problem->message, problem->message + size, strlen(problem->message + size) + 1);
        wp_error_prepend(problem, "%s/%s", wp_remote_url(remote), folder->name.text);
    }
    WP_TRY(wp_remote_set_damage(folder, problem, problem));
    return WP_CORRUPT;
}

static wp_status receive(const wp_remote *remote, const wp_remote_folder *folder, wp_parcel *parcel,
                         const wp_parcel *verified, const wp_io *io, wp_moved *moved,
                         wp_error *error) {
    wp_watch watch = wp_watch_from(io);
    WP_TRY(wp_remote_manifest(remote, folder, &watch, &parcel->text, &parcel->manifest, error));
    if (!wp_hash_equal(parcel->manifest.summary.seal, folder->facts->summary.seal)) {
        return WP_FAIL(error, WP_STORAGE, "%s/%s was replaced while it was being read.",
                       wp_remote_url(remote), folder->name.text);
    }
    WP_TRY(receive_data(remote, folder, parcel, verified, &watch, moved, error));
    WP_TRY(wp_parcel_verify(parcel, io, error));
    return receive_notes(remote, folder->facts, parcel->folder.text, error);
}

wp_status wp_mirror_download(const wp_remote *remote, wp_remote_folder *folder,
                             const char *directory, const wp_parcel *verified, const wp_io *io,
                             wp_moved *moved, wp_error *error) {
    const wp_remote_facts *facts = folder->facts;
    wp_parcel parcel = {0};
    wp_path final;
    wp_error problem;
    *moved = (wp_moved){.size_bytes = facts->summary.about.size_bytes};
    if (facts->status != WP_OK) {
        return WP_FAIL(error, facts->status, "%s", facts->damage);
    }
    WP_TRY(wp_path_join(&final, directory, folder->name.text, error));
    WP_TRY(wp_path_join(&parcel.folder, directory, wp_name_unfinished(folder->commit).text, error));
    WP_TRY(wp_folder_create(parcel.folder.text, error));
    wp_status status = receive(remote, folder, &parcel, verified, io, moved, &problem);
    if (status == WP_CORRUPT) {
        status = blame_bucket(remote, folder, parcel.folder.text, &problem);
    }
    if (status == WP_OK) {
        status = set_aside(remote, final.text, &problem);
    }
    if (status == WP_OK) {
        status = wp_commit_publish(parcel.folder.text, final.text, &parcel.text, &problem);
    } else {
        (void)wp_commit_discard(parcel.folder.text, NULL);
    }
    wp_parcel_free(&parcel);
    return status == WP_OK ? WP_OK : wp_error_copy(error, &problem);
}
