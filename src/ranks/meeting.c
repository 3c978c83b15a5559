#include "ranks/meeting.h"

#include "base/error.h"
#include "os/file.h"
#include "os/parallel.h"
#include "store/layout.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* NFS keeps a folder's attributes, and with them the names that it lacked, for up to 60 seconds. */
#define CACHED_FOR_NS (65 * WP_SECOND_NS)
#define DELAY_NS (3 * WP_SECOND_NS)
#define PAUSE_NS (WP_SECOND_NS / 10)

static uint64_t machine_id(void) {
    char host[256] = "";
    (void)gethostname(host, sizeof host - 1);
    return wp_hash_word(wp_hash_bytes(host, strlen(host)));
}

wp_status wp_ranks_greet(wp_ranks *ranks, wp_status status, wp_error *error) {
    uint64_t machine = machine_id();
    wp_agreement agreement = {.leader = {(uint64_t)wp_clock_wall_ns()}, .shared = {machine}};
    WP_TRY(wp_ranks_agree(ranks, WP_CALL_OPEN, 0, status, &agreement, error));
    ranks->token = agreement.leader[0];
    for (int rank = 0; rank < ranks->group.world_size; rank++) {
        ranks->on_this_machine +=
            rank != ranks->group.rank && wp_ranks_said(ranks, rank)->shared[0] == machine;
    }
    return WP_OK;
}

/* No cache can know of a name with the job's token in it. */
static wp_name sign_prefix(const wp_ranks *ranks) {
    wp_name name;
    (void)snprintf(name.text, sizeof name.text, WP_PASSING_PREFIX "%" PRIx64 "-", ranks->token);
    return name;
}

static wp_status sign_path(wp_path *path, const wp_ranks *ranks, const char *directory, int rank,
                           wp_error *error) {
    return wp_path_format(path, error, "%s/%s%d", directory, sign_prefix(ranks).text, rank);
}

static wp_status leave_sign(const char *path, wp_error *error) {
    wp_file file;
    WP_TRY(wp_file_create(&file, path, error));
    wp_file_close(&file);
    return WP_OK;
}

/* Listing a folder makes a client ask the server about it. */
static void refresh_cache(const char *folder) {
    wp_folder_names names;
    (void)wp_folder_list(folder, &names, NULL);
    wp_folder_names_free(&names);
}

static bool sees(const char *directory, const char *sign) {
    wp_path parent;
    if (wp_path_is_file(sign)) {
        return true;
    }
    wp_path_parent(&parent, directory);
    refresh_cache(parent.text);
    refresh_cache(directory);
    return wp_path_is_file(sign);
}

wp_status wp_ranks_meet(wp_ranks *ranks, const char *directory, const wp_io *io,
                        void (*on_delay)(void *context), void *context, wp_error *error) {
    const wp_group *group = &ranks->group;
    int64_t began_ns = wp_clock_steady_ns();
    wp_progress progress = {.io = io};
    wp_path sign = {""};
    bool found = false;
    wp_status status = sign_path(&sign, ranks, directory, 0, error);
    status = status == WP_OK && wp_ranks_lead(ranks) ? leave_sign(sign.text, error) : status;
    WP_CHECK(wp_ranks_agree(ranks, WP_CALL_OPEN, 0, status, NULL, error));
    /* The ranks wait together, so that none of them times out. */
    for (;;) {
        found = found || sees(directory, sign.text);
        wp_agreement agreement = {.leader = {(uint64_t)(wp_clock_steady_ns() - began_ns)},
                                  .highest = found ? 0 : group->world_size - group->rank};
        WP_CHECK(wp_ranks_agree(ranks, WP_CALL_OPEN, 0, status, &agreement, error));
        if (!agreement.highest) {
            break;
        }
        if (agreement.leader[0] > wp_min(CACHED_FOR_NS, group->timeout_ns)) {
            WP_CHECK(WP_FAIL(error, WP_STORAGE,
                             "The folder %s is not shared: rank %d does not see what rank 0 wrote "
                             "there. If each machine has a disk of its own, pass shared=False (in "
                             "C, set `unshared`). Otherwise give all ranks the same folder, on a "
                             "file system that every machine mounts.",
                             directory, group->world_size - (int)agreement.highest));
        }
        if (on_delay && agreement.leader[0] > DELAY_NS) {
            on_delay(context);
            on_delay = NULL;
        }
        status = wp_progress_sleep(&progress, PAUSE_NS, error);
    }
done:
    if (wp_ranks_lead(ranks) && *sign.text) {
        (void)wp_path_remove(sign.text, NULL);
    }
    return status;
}

static wp_status find_lowest_sign(const wp_ranks *ranks, const char *directory, int *lowest,
                                  wp_error *error) {
    const wp_name prefix = sign_prefix(ranks);
    size_t size = strlen(prefix.text);
    wp_folder_names names;
    wp_status status = wp_folder_list(directory, &names, error);
    for (size_t i = 0; status == WP_OK && i < names.count; i++) {
        if (strncmp(names.names[i], prefix.text, size) == 0) {
            *lowest = (int)wp_min(*lowest, strtoul(names.names[i] + size, NULL, 10));
        }
    }
    wp_folder_names_free(&names);
    return status;
}

static wp_status take_keepers(wp_ranks *ranks, const char *directory, wp_error *error) {
    ranks->node_count = 0;
    for (int rank = 0; rank < ranks->group.world_size; rank++) {
        int keeper = ranks->keepers[rank] = (int)wp_ranks_said(ranks, rank)->sum;
        ranks->node_count += keeper == rank;
        if (ranks->keepers[keeper] != keeper) {
            return WP_FAIL(error, WP_STORAGE,
                           "Rank %d sees only some of the ranks that share %s with it. Give each "
                           "machine a folder on its own disk, or leave out shared=False.",
                           rank, directory);
        }
    }
    return WP_OK;
}

wp_status wp_ranks_find_nodes(wp_ranks *ranks, const char *directory, wp_status status,
                              wp_error *error) {
    int keeper = ranks->group.rank;
    wp_path sign = {""};
    if (ranks->group.world_size == 1) {
        return status;
    }
    status = status == WP_OK ? sign_path(&sign, ranks, directory, keeper, error) : status;
    status = status == WP_OK ? leave_sign(sign.text, error) : status;
    WP_CHECK(wp_ranks_agree(ranks, WP_CALL_OPEN, 0, status, NULL, error));
    status = find_lowest_sign(ranks, directory, &keeper, error);
    WP_CHECK(wp_ranks_agree(ranks, WP_CALL_OPEN, 0, status,
                            &(wp_agreement){.sum = (uint64_t)keeper}, error));
    status = take_keepers(ranks, directory, error);
done:
    if (*sign.text) {
        (void)wp_path_remove(sign.text, NULL);
    }
    return status;
}
