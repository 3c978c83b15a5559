/* Healing a checkpoint's damaged files from the live state and from other checkpoints. Each rank
 * heals the files that it wrote. */
#include "base/error.h"
#include "checkpoint/chunks.h"
#include "checkpoint/rebuild.h"
#include "run/run.h"
#include "store/node.h"

/* A file and its spare are two. Where nothing is linked there is one in each checkpoint. */
enum { MOST_COPIES = 3 };

typedef struct healing {
    wp_run *run;
    const char *folder;
    wp_catalog catalog;
    const wp_leaves *live;
    wp_progress progress;
    uint64_t healed;
} healing;

/* The distinct files that should have the same bytes, the checkpoint's own first. */
typedef struct copies {
    wp_path paths[MOST_COPIES];
    uint64_t inodes[MOST_COPIES];
    size_t count;
} copies;

static wp_status add_copy(copies *found, const char *folder, const char *name, uint64_t inode,
                          wp_error *error) {
    for (size_t i = 0; i < found->count; i++) {
        if (found->inodes[i] == inode) {
            return WP_OK;
        }
    }
    found->inodes[found->count] = inode;
    return wp_path_join(&found->paths[found->count++], folder, name, error);
}

static wp_status find_copies(const healing *job, const wp_data_file *data, copies *found,
                             wp_error *error) {
    wp_path_facts facts;
    wp_file_size own;
    WP_TRY(wp_data_file_describe(data, &own, error));
    /* No other checkpoint shares a small file, so for one that is mangled the one before serves. */
    if (!own.has_digest) {
        wp_file file = {0};
        wp_status status = wp_data_file_open(job->folder, data, &file, error);
        wp_file_close(&file);
        WP_TRY(status);
    }
    WP_TRY(wp_path_inspect_in(job->folder, data->name, &facts, error));
    WP_TRY(add_copy(found, job->folder, data->name, facts.inode, error));
    for (size_t i = job->catalog.count; own.has_digest && i-- > 0;) {
        const wp_summary *other = wp_catalog_summary(&job->catalog, i);
        for (size_t f = 0; f < other->file_count && found->count < MOST_COPIES; f++) {
            const wp_file_size *file = &other->files[f];
            if (file->has_digest && file->inode && wp_hash_equal(file->digest, own.digest)) {
                WP_TRY(add_copy(found, other->about.path, file->name, file->inode, error));
            }
        }
    }
    return WP_OK;
}

/* Every checkpoint that links to the damaged file gets the good one. */
static wp_status relink(const healing *job, uint64_t damaged_inode, const char *good,
                        const char *temporary, wp_error *error) {
    wp_path path;
    for (size_t i = 0; damaged_inode && i < job->catalog.count; i++) {
        const wp_summary *other = wp_catalog_summary(&job->catalog, i);
        for (size_t f = 0; f < other->file_count; f++) {
            const wp_file_size *file = &other->files[f];
            if (file->inode != damaged_inode || wp_path_is_symlink(other->about.path)) {
                continue;
            }
            WP_TRY(wp_path_join(&path, other->about.path, file->name, error));
            if (strcmp(path.text, good) != 0) {
                WP_TRY(wp_path_link(good, temporary, error));
                WP_TRY(wp_rebuild_install(temporary, path.text, error));
            }
        }
    }
    return WP_OK;
}

static wp_status heal_copy(healing *job, const wp_data_file *data, const copies *all, size_t index,
                           wp_error *error) {
    wp_run *run = job->run;
    const char *path = all->paths[index].text;
    wp_past_file *past = wp_previous_file(&run->folder->parent.files, data->header_hash);
    wp_data_file named = *data;
    wp_path folder;
    wp_path temporary;
    wp_error damage;
    named.name = wp_path_name(path);
    wp_path_parent(&folder, path);
    wp_status status = wp_data_file_verify(folder.text, &named, &job->progress, &damage);
    if (status != WP_CORRUPT) {
        return status == WP_OK ? WP_OK : wp_error_copy(error, &damage);
    }
    past = past && past->stamp.inode == all->inodes[index] ? past : NULL;
    if (past) {
        past->rotted = true;
    }
    WP_TRY(wp_rebuild_path(&temporary, run->config.directory, run->ranks.group.rank, error));
    const wp_rebuild_sources sources = {all->paths, all->count, job->live, index};
    uint64_t free_bytes = UINT64_MAX;
    (void)wp_folder_free_bytes(folder.text, &free_bytes, NULL);
    /* A new file is better, as the old one may lie on a bad spot. But it may not have room. */
    status = free_bytes < data->size_bytes
                 ? WP_STORAGE
                 : wp_rebuild(data, &sources, temporary.text, &job->progress, error);
    bool in_place = status == WP_STORAGE;
    WP_TRY(in_place ? wp_rebuild(data, &sources, NULL, &job->progress, error) : status);
    WP_TRY(in_place ? WP_OK : wp_rebuild_install(temporary.text, path, error));
    job->healed++;
    wp_inbox_post(&run->inbox, WP_DAMAGE,
                  "%s The file was healed from the live state or another checkpoint's copy.",
                  damage.message);
    if (past) {
        past->rotted = wp_path_inspect(path, &past->stamp, NULL) != WP_OK;
    }
    return in_place ? WP_OK : relink(job, all->inodes[index], path, temporary.text, error);
}

/* What cannot be healed stays as it is, and keeps no other file from its turn. */
static wp_status heal_files(healing *job, wp_error *error) {
    const wp_group *group = &job->run->ranks.group;
    wp_status status = WP_OK;
    wp_manifest manifest;
    WP_CHECK(wp_manifest_open(job->folder, 0, &manifest, error));
    (void)wp_catalog_add_run(&job->catalog, job->run->config.directory, NULL);
    for (size_t f = 0; manifest.summary.chunk_bytes == WP_CHUNK_BYTES && f < manifest.file_count;
         f++) {
        const wp_data_file *data = &manifest.files[f];
        copies all = {.count = 0};
        bool mine = data->rank % group->world_size == group->rank &&
                    !wp_is_on_another_node(job->folder, data->name);
        WP_CHECK(mine ? find_copies(job, data, &all, error) : WP_OK);
        for (size_t i = 0; i < all.count; i++) {
            status = heal_copy(job, data, &all, i, error);
            WP_CHECK(wp_status_if_fatal(status));
        }
    }
done:
    wp_manifest_free(&manifest);
    return status;
}

wp_status wp_run_heal(wp_run *run, wp_call call, const char *folder, bool *healed,
                      wp_error *error) {
    healing job = {run, folder, .progress.io = &run->config.io};
    wp_agreement agreement = {.sum = run->config.keeps_folder &&
                                     wp_run_folder_confirm(run->folder, NULL) != WP_OK};
    wp_live live;
    *healed = false;
    WP_TRY(wp_ranks_agree(&run->ranks, call, run->step, WP_OK, &agreement, error));
    if (agreement.sum) {
        return WP_OK;
    }
    wp_status status = wp_live_capture(&live, &run->config, error);
    job.live = status == WP_OK ? &live.packing.leaves : NULL;
    if (wp_status_if_fatal(status) == WP_OK) {
        status = heal_files(&job, error);
    }
    wp_live_release(&live, &run->config);
    wp_catalog_free(&job.catalog);
    agreement.highest = job.healed;
    status = wp_status_if_fatal(status);
    WP_TRY(wp_ranks_agree(&run->ranks, call, run->step, status, &agreement, error));
    /* What this found is dealt with: it is healed, or the history or the resume knows of it. */
    if (run->config.keeps_folder) {
        (void)wp_damage_take_mark(run->config.directory);
    }
    *healed = agreement.highest;
    return WP_OK;
}
