/* A mirror in a folder, which may be on a network file system or a mounted bucket. It needs no
 * locks, links or renames, and writes each file once, from its start to its end.
 *
 * The folder also opens as a run, so a checkpoint's folder holds the mark of commit.h whenever it
 * has files and no manifest. And a run's own folder can become a mirror, so the journal may be one
 * file in place of its segments. That file is then the newer. */
#include "base/error.h"
#include "format/journal.h"
#include "os/file.h"
#include "store/bucket.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define MARK_NAME WP_MANIFEST_NAME WP_UNFINISHED
#define BLOCK_BYTES (4 * WP_MIB)

typedef enum renaming { UNTRIED, RENAMES, NO_RENAMES } renaming;

typedef struct mount {
    wp_path root;
    _Atomic renaming renaming;
} mount;

typedef struct serving {
    mount *mount;
    const wp_file_request *request;
    wp_file_reply *reply;
    wp_path path;
    wp_path folder; /* that holds it */
} serving;

static wp_status go_on(bool wanted, wp_error *error) {
    return wanted ? WP_OK : WP_FAIL(error, WP_CANCELLED, "Interrupted.");
}

static bool is_draft(const char *name) {
    return strncmp(name, WP_COPY_PREFIX, strlen(WP_COPY_PREFIX)) == 0;
}

static bool holds(const char *folder, const char *name) {
    wp_path_facts facts;
    return wp_path_inspect_in(folder, name, &facts, NULL) == WP_OK && facts.kind != WP_PATH_MISSING;
}

/* A folder that is not there has no names. */
static wp_status names_in(const char *folder, wp_folder_names *names, wp_error *error) {
    wp_status status = wp_folder_list(folder, names, error);
    names->count = status == WP_OK ? names->count : 0;
    return status == WP_NOT_FOUND ? WP_OK : status;
}

/* ---- Reading --------------------------------------------------------------------------------- */

/* An inode's number alone would not do: the next file may get it. */
static wp_status report(const serving *job, const char *name, wp_error *error) {
    wp_path_facts facts;
    char version[48];
    WP_TRY(wp_path_inspect_in(job->mount->root.text, name, &facts, error));
    (void)snprintf(version, sizeof version, "%" PRIu64 " %" PRId64, facts.inode, facts.modified_ns);
    return go_on(
        facts.kind != WP_PATH_FILE ||
            wp_file_reply_file(job->reply, name, facts.size_bytes, facts.modified_ns, version),
        error);
}

static wp_status list_checkpoint(const serving *job, const char *checkpoint, wp_error *error) {
    wp_status status = WP_OK;
    wp_folder_names names;
    wp_path folder;
    WP_TRY(wp_path_join(&folder, job->mount->root.text, checkpoint, error));
    WP_CHECK(names_in(folder.text, &names, error));
    for (size_t i = 0; i < names.count; i++) {
        wp_path name;
        WP_CHECK(wp_path_join(&name, checkpoint, names.names[i], error));
        WP_CHECK(wp_bucket_parse_name(name.text, &(wp_run_entry){0}) ? report(job, name.text, error)
                                                                     : WP_OK);
    }
done:
    wp_folder_names_free(&names);
    return status;
}

static wp_status list_run(const serving *job, wp_error *error) {
    wp_folder_names names;
    wp_status status = names_in(job->mount->root.text, &names, error);
    if (wp_path_is_file(job->mount->root.text)) {
        status = WP_FAIL(error, WP_EXISTS, "%s is a file, not a folder.", job->mount->root.text);
    }
    for (size_t i = 0; status == WP_OK && i < names.count; i++) {
        const char *name = names.names[i];
        status = wp_has_checkpoint_name(name) ? list_checkpoint(job, name, error) : WP_OK;
    }
    wp_folder_names_free(&names);
    return status;
}

/* Whether the request is for a segment of a journal that is one file, and where that lies. */
static bool is_within_journal(const serving *job, wp_path *journal, uint64_t *offset) {
    static const char start[] = WP_JOURNAL_NAME "-";
    const char *name = job->request->name;
    if (strncmp(name, start, strlen(start)) != 0) {
        return false;
    }
    *offset = strtoull(name + strlen(start), NULL, 10) * WP_JOURNAL_SEGMENT_BYTES;
    return wp_path_join(journal, job->mount->root.text, WP_JOURNAL_NAME, NULL) == WP_OK &&
           wp_path_is_file(journal->text);
}

static wp_status read_range(const serving *job, const char *path, uint64_t offset, uint64_t most,
                            wp_error *error) {
    wp_status status = WP_OK;
    wp_file file;
    WP_TRY(wp_file_open(&file, path, error));
    uint64_t at = wp_min(offset, file.size_bytes);
    uint64_t end = at + wp_min(most, file.size_bytes - at);
    char *block = malloc(wp_min(BLOCK_BYTES, end - at) + 1);
    WP_CHECK(block ? WP_OK : WP_OUT_OF_MEMORY(error));
    for (; at < end; at += BLOCK_BYTES) {
        size_t size = wp_min(BLOCK_BYTES, end - at);
        WP_CHECK(wp_file_read(&file, at, block, size, error));
        WP_CHECK(go_on(wp_file_reply_bytes(job->reply, block, size), error));
    }
done:
    free(block);
    wp_file_close(&file);
    return status;
}

static wp_status read_once(const serving *job, wp_error *error) {
    wp_path journal;
    uint64_t offset = 0;
    return is_within_journal(job, &journal, &offset)
               ? read_range(job, journal.text, offset, WP_JOURNAL_SEGMENT_BYTES, error)
               : read_range(job, job->path.text, job->request->offset, job->request->size_bytes,
                            error);
}

/* An NFS client remembers that a name was missing, for up to a minute or until it lists the folder.
 * Another machine may have written the file since. */
static wp_status read_file(const serving *job, wp_error *error) {
    wp_folder_names names;
    wp_status status = read_once(job, error);
    if (status != WP_NOT_FOUND) {
        return status;
    }
    (void)wp_folder_list(job->folder.text, &names, NULL);
    wp_folder_names_free(&names);
    return read_once(job, error);
}

/* ---- Writing --------------------------------------------------------------------------------- */

static wp_status mark(const char *folder, wp_error *error) {
    wp_path path;
    WP_TRY(wp_path_join(&path, folder, MARK_NAME, error));
    wp_status status = wp_file_store(path.text, "", 0, error);
    return status == WP_OK ? wp_folder_sync(folder, error) : status == WP_EXISTS ? WP_OK : status;
}

static wp_status prepare_folder(const serving *job, wp_error *error) {
    const char *root = job->mount->root.text;
    const char *folder = job->folder.text;
    WP_TRY(wp_folder_ensure(root, error));
    if (!strchr(job->request->name, '/') || holds(folder, WP_MANIFEST_NAME)) {
        return WP_OK;
    }
    wp_status status = wp_folder_create(folder, error);
    WP_TRY(status == WP_EXISTS ? WP_OK : status);
    WP_TRY(mark(folder, error));
    return wp_folder_sync(root, error);
}

static wp_status name_draft(const char *folder, wp_path *draft, wp_error *error) {
    uint64_t token = 0;
    WP_TRY(getentropy(&token, sizeof token) == 0
               ? WP_OK
               : WP_FAIL_SYSTEM(error, errno, "name a file in", folder));
    return wp_path_format(draft, error, "%s/" WP_COPY_PREFIX "%016" PRIx64, folder, token);
}

/* Some mounted buckets rename nothing. There a file appears whole when it is closed. */
static wp_status try_renaming(const serving *job, wp_error *error) {
    wp_path from;
    wp_path to;
    wp_error problem;
    WP_TRY(name_draft(job->folder.text, &from, error));
    WP_TRY(name_draft(job->folder.text, &to, error));
    WP_TRY(wp_file_store(from.text, "", 0, error));
    wp_status status = wp_path_rename(from.text, to.text, &problem);
    (void)wp_path_remove(status == WP_OK ? to.text : from.text, NULL);
    if (status != WP_OK && !wp_system_lacks_feature(problem.system_error)) {
        return wp_error_copy(error, &problem);
    }
    job->mount->renaming = status == WP_OK ? RENAMES : NO_RENAMES;
    return WP_OK;
}

/* Passes over the file to upload, and writes it to `other` or compares it with that. */
static wp_status pass_over(const serving *job, const wp_file *other, bool writing,
                           wp_error *error) {
    wp_status status = WP_OK;
    const wp_file_request *request = job->request;
    size_t block_bytes = wp_min(BLOCK_BYTES, request->size_bytes);
    wp_file source;
    WP_TRY(wp_file_open(&source, request->path, error));
    char *block = malloc(2 * block_bytes + 1);
    WP_CHECK(block ? WP_OK : WP_OUT_OF_MEMORY(error));
    for (uint64_t at = 0; at < request->size_bytes; at += block_bytes) {
        size_t size = wp_min(block_bytes, request->size_bytes - at);
        WP_CHECK(wp_file_read(&source, at, block, size, error));
        WP_CHECK(writing ? wp_file_write(other, at, block, size, error)
                         : wp_file_read(other, at, block + size, size, error));
        WP_CHECK(writing || memcmp(block, block + size, size) == 0 ? WP_OK : WP_MISMATCH);
        WP_CHECK(go_on(wp_file_reply_progress(job->reply, size, writing), error));
    }
done:
    free(block);
    wp_file_close(&source);
    return status;
}

static bool equals_upload(const serving *job, const char *path) {
    wp_file file;
    bool equal = wp_file_open(&file, path, NULL) == WP_OK &&
                 file.size_bytes == job->request->size_bytes &&
                 pass_over(job, &file, false, NULL) == WP_OK;
    wp_file_close(&file);
    return equal;
}

static wp_status create(const serving *job, const char *path, wp_error *error) {
    const wp_file_request *request = job->request;
    wp_file file;
    WP_TRY(wp_file_create(&file, path, error));
    wp_status status = request->path
                           ? pass_over(job, &file, true, error)
                           : wp_file_write(&file, 0, request->data, request->size_bytes, error);
    status = status == WP_OK ? wp_file_finish(&file, error) : status;
    wp_file_close(&file);
    if (status != WP_OK) {
        (void)wp_path_remove(path, NULL);
    }
    return status;
}

/* The data of a committed checkpoint is never replaced. */
static bool may_replace(const serving *job) {
    return !job->request->only_new &&
           !(job->request->path && holds(job->folder.text, WP_MANIFEST_NAME));
}

static wp_status place_by_draft(const serving *job, wp_error *error) {
    const char *path = job->path.text;
    wp_path draft;
    WP_TRY(job->mount->renaming == UNTRIED ? try_renaming(job, error) : WP_OK);
    if (job->mount->renaming == NO_RENAMES) {
        WP_TRY(may_replace(job) ? wp_path_remove(path, error) : WP_OK);
        return create(job, path, error);
    }
    WP_TRY(name_draft(job->folder.text, &draft, error));
    WP_TRY(create(job, draft.text, error));
    wp_status status = may_replace(job) ? wp_path_rename(draft.text, path, error)
                                        : wp_path_rename_new(draft.text, path, error);
    if (status != WP_OK) {
        (void)wp_path_remove(draft.text, NULL);
    }
    return status;
}

/* A draft's name tells the user nothing, and would make each repeat of a warning look new. */
static wp_status place_file(const serving *job, wp_error *error) {
    wp_status status = place_by_draft(job, error);
    if (status == WP_STORAGE && error->system_error && strstr(error->message, WP_COPY_PREFIX)) {
        return WP_FAIL_SYSTEM(error, error->system_error, "write to", job->mount->root.text);
    }
    return status;
}

static wp_status split_journal(const serving *job, const char *journal, wp_error *error) {
    wp_status status = WP_OK;
    wp_buffer whole = {0};
    WP_CHECK(wp_file_load(journal, SIZE_MAX / 2, &whole, error));
    for (size_t at = 0; at <= whole.size; at += WP_JOURNAL_SEGMENT_BYTES) {
        const wp_name name = wp_name_journal_segment(at / WP_JOURNAL_SEGMENT_BYTES);
        const wp_file_request request = {WP_FILE_WRITE, name.text,
                                         .size_bytes =
                                             wp_min(WP_JOURNAL_SEGMENT_BYTES, whole.size - at),
                                         .data = wp_buffer_string(&whole) + at};
        serving part = *job;
        part.request = &request;
        WP_CHECK(wp_path_join(&part.path, job->folder.text, name.text, error));
        WP_CHECK(place_file(&part, error));
    }
    WP_CHECK(wp_folder_sync(job->folder.text, error));
    status = wp_path_remove(journal, error);
done:
    wp_buffer_free(&whole);
    return status;
}

static wp_status write_file(const serving *job, wp_error *error) {
    wp_path journal;
    WP_TRY(prepare_folder(job, error));
    WP_TRY(is_within_journal(job, &journal, &(uint64_t){0})
               ? split_journal(job, journal.text, error)
               : WP_OK);
    WP_TRY(place_file(job, error));
    WP_TRY(wp_folder_sync(job->folder.text, error));
    if (holds(job->folder.text, WP_MANIFEST_NAME)) {
        (void)wp_path_remove_in(job->folder.text, MARK_NAME, NULL);
    }
    return WP_OK;
}

/* The bytes are compared, so that rot in the mirror reaches no new checkpoint. */
static bool link_equal(const serving *job) {
    wp_path equal;
    return job->request->equal && job->request->size_bytes >= WP_LINK_FROM_BYTES &&
           wp_path_join(&equal, job->mount->root.text, job->request->equal, NULL) == WP_OK &&
           job->mount->renaming != NO_RENAMES && equals_upload(job, equal.text) &&
           wp_path_link(equal.text, job->path.text, NULL) == WP_OK;
}

static wp_status upload(const serving *job, wp_error *error) {
    WP_TRY(prepare_folder(job, error));
    WP_TRY(link_equal(job) ? WP_OK : place_file(job, error));
    WP_TRY(report(job, job->request->name, error));
    return wp_folder_sync(job->folder.text, error);
}

/* ---- Removing -------------------------------------------------------------------------------- */

/* Takes away a folder that has nothing left but its mark, which must outlast the files. */
static void tidy(const char *folder) {
    wp_folder_names names;
    if (wp_folder_list(folder, &names, NULL) == WP_OK &&
        (names.count == 0 || (names.count == 1 && strcmp(names.names[0], MARK_NAME) == 0)) &&
        wp_folder_sync(folder, NULL) == WP_OK) {
        (void)wp_path_remove_in(folder, MARK_NAME, NULL);
        (void)wp_folder_remove(folder, NULL);
    }
    wp_folder_names_free(&names);
}

static wp_status remove_file(const serving *job, wp_error *error) {
    const char *folder = job->folder.text;
    bool is_manifest = strcmp(wp_path_name(job->path.text), WP_MANIFEST_NAME) == 0;
    /* A checkpoint that was moved elsewhere and linked back is the user's: only the link goes. */
    if (strchr(job->request->name, '/') && wp_path_is_symlink(folder)) {
        return wp_path_remove(folder, error);
    }
    if (is_manifest) {
        (void)mark(folder, NULL); /* a full disk may refuse, and then needs the space most */
    }
    WP_TRY(wp_path_remove(job->path.text, error));
    WP_TRY(is_manifest ? wp_folder_sync(folder, error) : WP_OK);
    if (strchr(job->request->name, '/')) {
        tidy(folder);
    }
    return WP_OK;
}

static wp_status remove_drafts(const char *folder, wp_error *error) {
    wp_folder_names names;
    wp_status status = names_in(folder, &names, error);
    for (size_t i = 0; status == WP_OK && i < names.count; i++) {
        status =
            is_draft(names.names[i]) ? wp_path_remove_in(folder, names.names[i], error) : WP_OK;
    }
    wp_folder_names_free(&names);
    return status;
}

static wp_status sweep(const serving *job, wp_error *error) {
    wp_status status = WP_OK;
    const char *root = job->mount->root.text;
    wp_folder_names names;
    WP_CHECK(names_in(root, &names, error));
    for (size_t i = 0; i < names.count; i++) {
        wp_path folder;
        uint64_t commit = 0;
        WP_CHECK(wp_path_join(&folder, root, names.names[i], error));
        if (wp_name_parse(names.names[i], &commit, &(int64_t){0}) &&
            commit <= job->request->commit && !holds(folder.text, WP_MANIFEST_NAME)) {
            WP_CHECK(remove_drafts(folder.text, error));
            tidy(folder.text);
        }
    }
    status = remove_drafts(root, error);
done:
    wp_folder_names_free(&names);
    return status;
}

static wp_status serve(void *place, const wp_file_request *request, wp_file_reply *reply,
                       wp_error *error) {
    serving job = {place, request, .reply = reply};
    WP_TRY(wp_path_join(&job.path, job.mount->root.text, request->name, error));
    wp_path_parent(&job.folder, job.path.text);
    switch (request->action) {
    case WP_FILE_LIST:
        return *request->name ? list_checkpoint(&job, request->name, error) : list_run(&job, error);
    case WP_FILE_READ:
        return read_file(&job, error);
    case WP_FILE_WRITE:
        return write_file(&job, error);
    case WP_FILE_UPLOAD:
        return upload(&job, error);
    case WP_FILE_REMOVE:
        return remove_file(&job, error);
    default:
        return sweep(&job, error);
    }
}

static wp_status open_mount(void *context, const char *path, void **place, wp_error *error) {
    (void)context;
    mount opened = {.renaming = UNTRIED};
    WP_TRY(wp_path_clean(&opened.root, path, error));
    *place = malloc(sizeof opened);
    WP_TRY(*place ? WP_OK : WP_OUT_OF_MEMORY(error));
    *(mount *)*place = opened;
    return WP_OK;
}

const wp_file_system wp_mounted_file_system = {sizeof(wp_file_system), NULL, open_mount, serve,
                                               free};
