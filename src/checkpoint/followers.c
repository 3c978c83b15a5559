#include "checkpoint/followers.h"

#include "os/file.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define DEBT_NAME ".waypost.followed"

enum { CHECKED_FROM = 17, HOST_BYTES = 128 };

static uint64_t checksum(const wp_lease_text *lease) {
    return wp_hash_word(
        wp_hash_bytes(lease->text + CHECKED_FROM, sizeof lease->text - CHECKED_FROM));
}

/* "CHECKSUM HELD SEEN BACKLOG HOST", with "-" for the host of one that could take no lock. */
wp_lease_text wp_lease_format(const wp_claim *claim, bool is_locked) {
    wp_lease_text lease;
    char host[HOST_BYTES] = "-";
    char digits[CHECKED_FROM + 1];
    if (is_locked) {
        (void)gethostname(host, sizeof host - 1);
    }
    memset(lease.text, '\n', sizeof lease.text);
    int size = snprintf(lease.text + CHECKED_FROM, sizeof lease.text - CHECKED_FROM,
                        "%" PRIu64 " %" PRIu64 " %" PRIu64 " %s", claim->held, claim->seen,
                        claim->backlog, host);
    lease.text[CHECKED_FROM + size] = '\n';
    (void)snprintf(digits, sizeof digits, "%016" PRIx64 " ", checksum(&lease));
    memcpy(lease.text, digits, CHECKED_FROM);
    return lease;
}

static bool parse(wp_lease_text *lease, wp_claim *claim, bool *locks_here) {
    char host[HOST_BYTES] = "";
    char *at = NULL;
    uint64_t expected = checksum(lease);
    lease->text[sizeof lease->text - 1] = '\0';
    if (strtoull(lease->text, &at, 16) != expected) {
        return false;
    }
    claim->held = strtoull(at, &at, 10);
    claim->seen = strtoull(at, &at, 10);
    claim->backlog = strtoull(at, &at, 10);
    at += *at == ' ';
    at[strcspn(at, "\n")] = '\0';
    (void)gethostname(host, sizeof host - 1);
    *locks_here = strcmp(at, host) == 0;
    return true;
}

static wp_status read_lease(const char *path, int64_t now_ns, wp_claim *claim, bool *lives,
                            wp_error *error) {
    enum { TRIES = 3 }; /* it may be read as it is written */
    wp_file file;
    wp_path_facts facts;
    wp_lease_text lease;
    bool locks_here = false;
    int locked = -1;
    *claim = (wp_claim){.backlog = WP_DEFAULT_BACKLOG};
    /* Opening it first makes a network file system ask its server for the time of the change. */
    if (wp_file_open(&file, path, NULL) == WP_OK) {
        for (int i = 0; i < TRIES; i++) {
            if (wp_file_read(&file, 0, lease.text, sizeof lease.text, NULL) == WP_OK &&
                parse(&lease, claim, &locks_here)) {
                break;
            }
        }
        locked = wp_lock_is_held(&file);
        wp_file_close(&file);
    }
    WP_TRY(wp_path_inspect(path, &facts, error));
    *lives = locked == 1 || (facts.kind == WP_PATH_FILE && !(locked == 0 && locks_here) &&
                             now_ns - facts.modified_ns < WP_LEASE_NS);
    return WP_OK;
}

static wp_status find(const char *directory, int64_t now_ns, bool removes_dead, wp_followers *out,
                      wp_error *error) {
    wp_status status = WP_OK;
    wp_folder_names names;
    *out = (wp_followers){0};
    WP_CHECK(wp_folder_list(directory, &names, error));
    for (size_t i = 0; i < names.count; i++) {
        wp_path path;
        bool lives = false;
        if (strncmp(names.names[i], WP_LEASE_PREFIX, strlen(WP_LEASE_PREFIX)) != 0) {
            continue;
        }
        WP_CHECK(wp_path_join(&path, directory, names.names[i], error));
        WP_CHECK(WP_RESERVE(out->claims, out->capacity, out->count + 1, error));
        WP_CHECK(read_lease(path.text, now_ns, &out->claims[out->count], &lives, error));
        out->count += lives;
        if (!lives && removes_dead) {
            (void)wp_path_remove(path.text, NULL);
        }
    }
done:
    wp_folder_names_free(&names);
    return status;
}

wp_status wp_followers_find(const char *directory, wp_followers *out, wp_error *error) {
    return find(directory, wp_clock_wall_ns(), false, out, error);
}

void wp_followers_spare(const wp_followers *followers, int64_t allowance, wp_catalog *catalog) {
    for (size_t i = 0; i < followers->count; i++) {
        wp_spare_for(&followers->claims[i], allowance, catalog->items, catalog->count);
    }
}

void wp_followers_free(wp_followers *followers) {
    free(followers->claims);
    *followers = (wp_followers){0};
}

/* It may fail: a full disk must not keep a run from being pruned. */
static bool set_mark(const char *directory, const char *name, bool wanted) {
    wp_path path;
    wp_file file;
    if (wp_path_join(&path, directory, name, NULL) != WP_OK) {
        return false;
    }
    if (!wanted) {
        return wp_path_remove(path.text, NULL) == WP_OK;
    }
    bool created = wp_file_create(&file, path.text, NULL) == WP_OK;
    if (created) {
        wp_file_close(&file);
    }
    return created;
}

/* The new mark's time is by the clock that the leases' are by, which may not be this machine's. */
wp_status wp_pruning_begin(const char *directory, wp_catalog *catalog, int64_t allowance,
                           wp_error *error) {
    wp_followers followers;
    wp_path_facts mark = {0};
    if (set_mark(directory, WP_PRUNING_MARK_NAME, true)) {
        (void)wp_path_inspect_in(directory, WP_PRUNING_MARK_NAME, &mark, NULL);
    }
    wp_status status =
        find(directory, mark.kind == WP_PATH_FILE ? mark.modified_ns : wp_clock_wall_ns(), true,
             &followers, error);
    wp_followers_spare(&followers, allowance, catalog);
    wp_followers_free(&followers);
    return status;
}

void wp_pruning_end(const char *directory) {
    (void)set_mark(directory, WP_PRUNING_MARK_NAME, false);
}

void wp_debt_set(const char *directory, bool is_owed) {
    if (is_owed != wp_debt_is_owed(directory)) {
        (void)set_mark(directory, DEBT_NAME, is_owed);
    }
}

bool wp_debt_is_owed(const char *directory) {
    wp_path path;
    return wp_path_join(&path, directory, DEBT_NAME, NULL) == WP_OK && wp_path_is_file(path.text);
}
