#include "run/download.h"

#include "base/error.h"
#include "checkpoint/chunks.h"
#include "os/file.h"

/* As `highest`. With the second, `leader` names the checkpoint. */
enum { BUSY = 1, FETCH_SHARES };

#define MEETING_EVERY_NS (WP_SECOND_NS / 10)
#define LEAST_PART_BYTES WP_MIB
#define MOST_PART_BYTES (16 * WP_MIB)

static wp_status meet(wp_downloads *downloads, wp_agreement *agreement) {
    wp_run *run = downloads->run;
    wp_error *lost = &downloads->lost_touch;
    if (lost->status == WP_OK) {
        lost->status =
            wp_ranks_agree(&run->ranks, downloads->call, run->step, WP_OK, agreement, lost);
    }
    downloads->next_meeting_ns = wp_clock_steady_ns() + MEETING_EVERY_NS;
    return lost->status;
}

static bool give_sign_of_life(void *context, uint64_t done_bytes, uint64_t total_bytes) {
    wp_downloads *downloads = context;
    if (wp_clock_steady_ns() >= downloads->next_meeting_ns) {
        (void)meet(downloads, &(wp_agreement){.highest = BUSY});
    }
    return downloads->lost_touch.status == WP_OK &&
           wp_mirror_wait_poll(&downloads->wait, done_bytes, total_bytes);
}

void wp_downloads_begin(wp_downloads *downloads, wp_run *run, wp_call call) {
    const wp_config *config = &run->config;
    const wp_store_folder *mirror = config->mirror ? wp_mirror_place(config->mirror)
                                    : config->share_uploader
                                        ? wp_share_uploader_mirror(config->share_uploader)
                                        : NULL;
    *downloads = (wp_downloads){
        run,
        call,
        {sizeof(wp_io), config->io.threads, .context = downloads, .progress = give_sign_of_life},
        wp_mirror_wait_begin(config),
        .mirror.progress.io = &downloads->io};
    if (mirror) {
        downloads->mirror.run = (wp_store_folder){mirror->store, .path = mirror->path};
    }
}

void wp_downloads_free(wp_downloads *downloads) {
    wp_inventory_free(&downloads->mirror);
}

wp_status wp_downloads_find(wp_downloads *downloads, const char *name, wp_inventory_item **out,
                            wp_error *error) {
    *out = NULL;
    if (!downloads->mirror.run.store) {
        return WP_OK;
    }
    WP_TRY(downloads->is_listed ? WP_OK : wp_inventory_refresh(&downloads->mirror, error));
    downloads->is_listed = true;
    wp_inventory_item *item = wp_inventory_find(&downloads->mirror, name);
    WP_TRY(item ? wp_item_describe(item, error) : WP_OK);
    *out = wp_item_is_whole(item) ? item : NULL;
    return WP_OK;
}

typedef struct fetching {
    const wp_store_folder *from;
    const wp_data_file *data;
    uint64_t part_bytes;
    wp_file file;
} fetching;

static wp_status fetch_part(void *context, size_t index, void *scratch, wp_error *error) {
    const fetching *job = context;
    uint64_t offset = index * job->part_bytes;
    size_t size = wp_min(job->part_bytes, job->data->size_bytes - offset);
    WP_TRY(job->from->store->read(job->from, job->data->name, offset, scratch, size, error));
    job->from->progress->done_bytes += size;
    return wp_file_write(&job->file, offset, scratch, size, error);
}

wp_status wp_downloads_fetch(wp_downloads *downloads, const wp_inventory_item *from,
                             const wp_manifest *manifest, size_t file, const char *folder,
                             wp_error *error) {
    const wp_config *config = &downloads->run->config;
    const wp_data_file *data = &manifest->files[file];
    int connections = from->folder.store->connections;
    uint64_t even_bytes = wp_round_up(data->size_bytes / (uint64_t)connections, WP_MIB);
    wp_status status = WP_OK;
    wp_path draft;
    wp_path final;
    fetching job = {&from->folder, data,
                    .part_bytes = wp_min(wp_max(even_bytes, LEAST_PART_BYTES), MOST_PART_BYTES)};

    wp_manifest one = {.summary = manifest->summary, .files = &(wp_data_file){0}, .file_count = 1};
    WP_TRY(
        wp_path_format(&draft, error, "%s/" WP_PASSING_PREFIX "%s", config->directory, data->name));
    WP_TRY(wp_path_join(&final, folder, data->name, error));
    *one.files = *data;
    one.files->name = wp_path_name(draft.text);
    WP_TRY(wp_path_remove(draft.text, error));
    WP_CHECK(wp_file_create(&job.file, draft.text, error));
    WP_CHECK(wp_file_reserve(&job.file, data->size_bytes, error));
    WP_CHECK(wp_parallel_waiting(&(wp_work){fetch_part, &job,
                                            wp_chunk_count(data->size_bytes, job.part_bytes),
                                            connections, job.part_bytes, from->folder.progress},
                                 error));
    WP_CHECK(wp_file_finish(&job.file, error));
    WP_CHECK(wp_chunks_verify(config->directory, from->folder.path, &one, NULL, 0, 1,
                              &downloads->io, error));
    status = wp_path_rename(draft.text, final.text, error);
done:
    wp_file_close(&job.file);
    if (status != WP_OK) {
        (void)wp_path_remove(draft.text, NULL);
    }
    /* Damage is that of the mirror's file, not of the draft. */
    char *prefix = status == WP_CORRUPT ? strstr(error->message, WP_PASSING_PREFIX) : NULL;
    if (prefix) {
        const char *rest = prefix + strlen(WP_PASSING_PREFIX);
        memmove(prefix, rest, strlen(rest) + 1);
    }
    return status;
}

/* With a rank of -1, all that the folder lacks. */
static wp_status fetch_files(wp_downloads *downloads, const wp_inventory_item *from,
                             const wp_manifest *manifest, int rank, const char *folder,
                             wp_error *error) {
    for (size_t i = 0; i < manifest->file_count; i++) {
        const wp_data_file *file = &manifest->files[i];
        wp_path_facts facts = {0};
        WP_TRY(rank < 0 ? wp_path_inspect_in(folder, file->name, &facts, error) : WP_OK);
        bool due = rank < 0 ? facts.kind == WP_PATH_MISSING
                            : file->rank % downloads->run->ranks.group.world_size == rank;
        WP_TRY(due ? wp_downloads_fetch(downloads, from, manifest, i, folder, error) : WP_OK);
    }
    return WP_OK;
}

static wp_status fetch_share(wp_downloads *downloads, uint64_t commit, int64_t step,
                             wp_error *error) {
    const wp_config *config = &downloads->run->config;
    wp_status status = WP_OK;
    wp_inventory_item *item = NULL;
    wp_manifest manifest = {0};
    wp_buffer text = {0};
    wp_path label;
    wp_path draft;
    WP_TRY(wp_path_join(&draft, config->directory, wp_name_unfinished(commit).text, error));
    WP_TRY(wp_downloads_find(downloads, wp_name_checkpoint(commit, step).text, &item, error));
    if (!item) {
        return WP_OK;
    }
    bool own_part_serves = item->found.summary.about.world_size <= config->group.world_size;
    WP_CHECK(wp_manifest_load(&item->folder, &label, &text, error));
    WP_CHECK(wp_manifest_read_for_rank(wp_buffer_string(&text), text.size, label.text,
                                       config->group.rank, own_part_serves ? 0 : SIZE_MAX,
                                       &manifest, error));
    status = fetch_files(downloads, item, &manifest, config->group.rank, draft.text, error);
done:
    wp_manifest_free(&manifest);
    wp_buffer_free(&text);
    return status;
}

wp_status wp_downloads_agree(wp_downloads *downloads, wp_status status, wp_agreement *agreement,
                             wp_error *error) {
    wp_run *run = downloads->run;
    wp_agreement others;
    wp_error problem;
    do {
        others = (wp_agreement){0};
        if (meet(downloads, &others) != WP_OK) {
            return wp_error_copy(error, &downloads->lost_touch);
        }
        /* What this rank fails to fetch, rank 0 does, and it then meets any damage itself. */
        if (others.highest == FETCH_SHARES &&
            fetch_share(downloads, others.leader[0], (int64_t)others.leader[1], &problem) ==
                WP_CANCELLED) {
            status = wp_error_copy(error, &problem);
        }
    } while (others.highest);
    return wp_ranks_agree(&run->ranks, downloads->call, run->step, status, agreement, error);
}

/* Rank 0 goes on after this, so it says that it is busy, and counts the others who are. */
static wp_status await_shares(wp_downloads *downloads, wp_error *error) {
    const wp_ranks *ranks = &downloads->run->ranks;
    for (bool any = true; any;) {
        if (meet(downloads, &(wp_agreement){.highest = BUSY}) != WP_OK) {
            return wp_error_copy(error, &downloads->lost_touch);
        }
        any = false;
        for (int rank = 1; rank < ranks->group.world_size; rank++) {
            any = any || wp_ranks_said(ranks, rank)->highest;
        }
    }
    return WP_OK;
}

wp_status wp_downloads_carry(void *context, const wp_cargo *cargo, wp_error *error) {
    wp_downloads *downloads = context;
    const wp_config *config = &downloads->run->config;
    const wp_run_entry *entry = cargo->from->entry;
    wp_path draft;
    WP_TRY(wp_path_join(&draft, config->directory, wp_name_unfinished(entry->commit).text, error));
    WP_TRY(wp_folder_create(draft.text, error));
    *cargo->draft = draft;
    if (config->is_spread) {
        return WP_OK;
    }
    (void)meet(downloads,
               &(wp_agreement){{entry->commit, (uint64_t)entry->step}, .highest = FETCH_SHARES});
    wp_status status = fetch_files(downloads, cargo->from, cargo->manifest, 0, draft.text, error);
    WP_TRY(await_shares(downloads, error));
    WP_TRY(status);
    *cargo->moved_bytes = cargo->manifest->summary.about.size_bytes;
    return fetch_files(downloads, cargo->from, cargo->manifest, -1, draft.text, error);
}
