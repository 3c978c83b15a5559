/* Listing, pruning, pinning and annotating from outside a run. */
#include "base/error.h"
#include "base/table.h"
#include "checkpoint/catalog.h"
#include "checkpoint/followers.h"
#include "checkpoint/opened.h"
#include "checkpoint/pruning.h"
#include "checkpoint/remote.h"
#include "checkpoint/trim.h"
#include "os/anchor.h"
#include "os/lock.h"
#include "policy/retention.h"
#include "store/commit.h"
#include "store/node.h"

#include <stdlib.h>

struct wp_listing {
    wp_catalog catalog;
    wp_remote *remote; /* of a URL; the catalog borrows from it */
    wp_keep keep;
    wp_followers followers;
    const char *path; /* only while it is being opened */
    bool alone;       /* the path was one checkpoint */
};

static wp_status decide(wp_listing *listing, wp_error *error) {
    wp_catalog *catalog = &listing->catalog;
    WP_TRY(wp_retention_decide(&listing->keep, catalog->items, catalog->count, &catalog->arena,
                               error));
    wp_followers_spare(&listing->followers, WP_SPARE_ALL, catalog);
    bool mixed = wp_catalog_check_one_run(catalog, "", NULL) != WP_OK;
    for (size_t i = 0; mixed && i < catalog->count; i++) {
        catalog->items[i]->keep = WP_KEEP_NO_RULE;
        catalog->items[i]->reason = "runs are mixed";
    }
    /* The rules compare checkpoints, so they would call any that is listed alone the newest. */
    wp_checkpoint *only = listing->alone && catalog->count ? catalog->items[0] : NULL;
    if (only && !only->damage) {
        only->keep = only->pinned ? WP_KEEP_PINNED : WP_KEEP_NO_RULE;
        only->reason = only->pinned ? "pinned" : only->commit ? "unknown: list its run" : "no rule";
    }
    return WP_OK;
}

/* For a path that is neither a run nor a checkpoint. An empty folder passes as a run. */
static wp_status explain_other(const char *path, wp_error *error) {
    wp_path_facts facts;
    WP_TRY(wp_path_inspect(path, &facts, error));
    if (facts.kind == WP_PATH_MISSING) {
        return wp_path_explain_missing(path, error);
    }
    if (facts.kind != WP_PATH_FOLDER) {
        return WP_FAIL(error, WP_UNSUPPORTED, "%s is a file, not a run or a checkpoint folder.",
                       path);
    }
    return WP_OK;
}

static wp_status fill_from_url(wp_listing *listing, const char *url, wp_error *error) {
    wp_catalog *catalog = &listing->catalog;
    wp_description found;
    WP_TRY(wp_remote_open(url, NULL, &listing->remote, error));
    listing->alone = listing->remote->checkpoint.store != NULL;
    if (!listing->alone) {
        return wp_inventory_catalog(&listing->remote->inventory, NULL, catalog, error);
    }
    WP_TRY(wp_describe(&listing->remote->checkpoint, &catalog->arena, &found, error));
    return wp_catalog_add(catalog, &found.summary, error);
}

static wp_status fill(void *context, wp_error *error) {
    wp_listing *listing = context;
    const char *path = listing->path;
    wp_path clean;
    wp_place place = WP_PLACE_OTHER;
    listing->catalog.count = 0;
    WP_TRY(wp_path_clean(&clean, path, error));
    WP_TRY(wp_place_identify(clean.text, &place, error));
    if (place == WP_PLACE_CHECKPOINT) {
        listing->alone = true;
        return wp_catalog_add_checkpoint(&listing->catalog, clean.text, error);
    }
    if (place == WP_PLACE_OTHER) {
        WP_TRY(explain_other(clean.text, error));
    }
    wp_followers_free(&listing->followers);
    WP_TRY(wp_followers_find(clean.text, &listing->followers, error));
    return wp_catalog_add_run(&listing->catalog, clean.text, error);
}

wp_status wp_listing_open(const char *path, const wp_keep *keep, wp_listing **out,
                          wp_error *error) {
    wp_status status = WP_OK;
    wp_listing *listing = calloc(1, sizeof *listing);
    *out = NULL;
    if (!listing) {
        return WP_OUT_OF_MEMORY(error);
    }
    WP_CHECK(wp_keep_copy(keep, &listing->catalog.arena, &listing->keep, error));
    listing->path = wp_path_unless_url(path);
    WP_CHECK(listing->path ? wp_anchor_read(listing->path, fill, listing, error)
                           : fill_from_url(listing, path, error));
    for (size_t i = 0; !keep && i < listing->catalog.count; i++) {
        const wp_summary *summary = wp_catalog_summary(&listing->catalog, i);
        listing->keep = summary->file_count ? summary->keep : listing->keep;
    }
    WP_CHECK(decide(listing, error));
    *out = listing;
    return WP_OK;
done:
    wp_listing_free(listing);
    return status;
}

size_t wp_listing_count(const wp_listing *listing) {
    return listing->catalog.count;
}

const wp_checkpoint *wp_listing_get(const wp_listing *listing, size_t index) {
    return index < listing->catalog.count ? listing->catalog.items[index] : NULL;
}

const wp_checkpoint *wp_listing_best(const wp_listing *listing, const wp_best *best) {
    const wp_catalog *catalog = &listing->catalog;
    return best && best->metric
               ? wp_listing_get(listing, wp_retention_best(best, catalog->items, catalog->count))
               : NULL;
}

const wp_keep *wp_listing_keep(const wp_listing *listing) {
    return &listing->keep;
}

uint64_t wp_listing_disk_bytes(const wp_listing *listing) {
    wp_table inodes = {0};
    uint64_t size_bytes = 0;
    for (size_t i = 0; i < listing->catalog.count; i++) {
        const wp_summary *one = wp_catalog_summary(&listing->catalog, i);
        for (const wp_file_size *file = one->files; file < one->files + one->file_count; file++) {
            size_t known = WP_ABSENT;
            (void)wp_table_add(&inodes, &file->inode, sizeof file->inode, 0, &known, NULL);
            size_bytes += known == WP_ABSENT || !file->inode ? file->size_bytes : 0;
        }
    }
    wp_table_free(&inodes);
    return size_bytes;
}

static bool is_place(const char *path, wp_place wanted) {
    wp_place place = WP_PLACE_OTHER;
    return wp_place_identify(path, &place, NULL) == WP_OK && place == wanted;
}

char *wp_run_locate(const char *path) {
    wp_path outer;
    wp_path inner;
    bool holds_run = wp_path_clean(&outer, path, NULL) == WP_OK &&
                     wp_path_join(&inner, outer.text, "waypost", NULL) == WP_OK &&
                     is_place(inner.text, WP_PLACE_RUN) && is_place(outer.text, WP_PLACE_OTHER);
    return strdup(holds_run ? inner.text : path);
}

void wp_listing_free(wp_listing *listing) {
    if (listing) {
        wp_catalog_free(&listing->catalog);
        wp_followers_free(&listing->followers);
        wp_remote_close(listing->remote);
        free(listing);
    }
}

static wp_status verify_one(wp_listing *listing, wp_checkpoint *checkpoint, const wp_io *io,
                            wp_error *error) {
    wp_opened_checkpoint *opened = NULL;
    wp_error problem;
    wp_status status = wp_checkpoint_open(checkpoint->path, 0, &opened, &problem);
    if (status == WP_OK) {
        status = wp_checkpoint_verify(opened, io, &problem);
    }
    wp_checkpoint_close(opened);
    if (status != WP_CORRUPT) {
        return status == WP_OK ? WP_OK : wp_error_copy(error, &problem);
    }
    checkpoint->damage = wp_arena_text(&listing->catalog.arena, problem.message);
    return checkpoint->damage ? WP_OK : WP_OUT_OF_MEMORY(error);
}

/* Each damaged survivor frees a place for another, which must be read in its turn. */
static wp_status verify_survivors(wp_listing *listing, const wp_io *io, wp_error *error) {
    wp_catalog *catalog = &listing->catalog;
    bool *verified = wp_arena_allocate(&catalog->arena, catalog->count, sizeof *verified);
    bool any_goes = false;
    WP_TRY(verified ? WP_OK : WP_OUT_OF_MEMORY(error));
    for (size_t i = 0; i < catalog->count; i++) {
        any_goes = any_goes || !catalog->items[i]->keep;
    }
    for (bool again = any_goes; again;) {
        again = false;
        for (size_t i = 0; i < catalog->count; i++) {
            wp_checkpoint *checkpoint = catalog->items[i];
            if (checkpoint->keep && !checkpoint->damage && !verified[i]) {
                WP_TRY(verify_one(listing, checkpoint, io, error));
                verified[i] = true;
                again = again || checkpoint->damage;
            }
        }
        WP_TRY(decide(listing, error));
    }
    return WP_OK;
}

wp_status wp_place_require_run(const char *directory, wp_error *error) {
    wp_place place = WP_PLACE_OTHER;
    WP_TRY(wp_place_identify(directory, &place, error));
    if (place == WP_PLACE_RUN) {
        return WP_OK;
    }
    WP_TRY(explain_other(directory, error));
    return WP_FAIL(error, WP_NOT_FOUND, "%s is %s.", directory,
                   place == WP_PLACE_CHECKPOINT ? "one checkpoint, not a run"
                                                : "not a run: it holds no checkpoint");
}

/* Against the newest checkpoint that is not damaged. */
static wp_status check_entries(const wp_listing *listing, wp_error *error) {
    for (size_t i = listing->catalog.count; listing->keep.only_count && i-- > 0;) {
        wp_opened_checkpoint *opened = NULL;
        if (!listing->catalog.items[i]->damage) {
            WP_TRY(wp_checkpoint_open(listing->catalog.items[i]->path, 0, &opened, error));
            wp_status status = wp_trim_check(&listing->keep, opened->tree, error);
            wp_checkpoint_close(opened);
            return status;
        }
    }
    return WP_OK;
}

wp_status wp_prune(const char *directory, const wp_keep *keep, bool dry_run, const wp_io *io,
                   wp_listing **out, wp_error *error) {
    static const wp_keep no_rule = {.struct_size = sizeof no_rule};
    wp_status status = WP_OK;
    wp_lock *lock = NULL;
    wp_listing *listing = NULL;
    wp_path path;
    size_t swept = 0;
    *out = NULL;
    WP_TRY(wp_path_clean(&path, directory, error));
    WP_TRY(wp_place_require_run(path.text, error));
    if (wp_node_is_marked(path.text)) {
        return WP_FAIL(error, WP_UNSUPPORTED,
                       "%s holds only one node's part, and there is no telling here what the other "
                       "nodes have or keep. Give the job the rules, such as keep_last, and it "
                       "prunes all of its nodes.",
                       path.text);
    }
    if (!dry_run) {
        WP_TRY(wp_lock_run(path.text, &lock, error));
    }
    if (lock && wp_lock_is_real(lock)) {
        (void)wp_commit_sweep(path.text, &swept, NULL);
    }
    WP_CHECK(wp_listing_open(path.text, keep ? keep : &no_rule, &listing, error));
    WP_CHECK(wp_catalog_check_one_run(&listing->catalog, path.text, error));
    WP_CHECK(check_entries(listing, error));
    WP_CHECK(verify_survivors(listing, io, error));
    WP_CHECK(dry_run || !listing->catalog.count
                 ? WP_OK
                 : wp_prune_decided(&listing->catalog, path.text, &listing->keep, io, error));
    *out = listing;
    listing = NULL;
done:
    wp_listing_free(listing);
    wp_lock_release(lock);
    return status;
}

static wp_status change_notes(const char *path, const wp_notes *change, wp_error *error) {
    wp_path clean;
    wp_path folder;
    wp_place place = WP_PLACE_OTHER;
    wp_commit_state state = WP_STATE_GONE;
    WP_TRY(wp_path_clean(&clean, path, error));
    WP_TRY(wp_place_identify(clean.text, &place, error));
    if (place == WP_PLACE_OTHER) {
        WP_TRY(explain_other(clean.text, error));
        return WP_FAIL(error, WP_NOT_FOUND, "%s is neither a run nor a checkpoint.", clean.text);
    }
    folder = clean;
    if (place == WP_PLACE_RUN) {
        WP_TRY(wp_run_find(clean.text, NULL, &folder, error));
    }
    WP_TRY(wp_commit_state_find(folder.text, &state, error));
    if (state != WP_STATE_COMMITTED) {
        return wp_checkpoint_lacks(WP_LOCAL(folder.text), WP_MANIFEST_NAME, error);
    }
    return wp_notes_update(WP_LOCAL(folder.text), change, error);
}

wp_status wp_checkpoint_pin(const char *path, bool pinned, wp_error *error) {
    return change_notes(path, &(wp_notes){.sets_pin = true, .pinned = pinned}, error);
}

wp_status wp_checkpoint_annotate(const char *path, const wp_metric *metrics, size_t count,
                                 wp_error *error) {
    WP_TRY(wp_metrics_check(metrics, count, error));
    return change_notes(path, &(wp_notes){.metrics = metrics, .metric_count = count}, error);
}
