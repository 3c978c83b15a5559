/* What every store must do. With no argument this runs on a run's folder, on the bucket in memory
 * and on a mirror's folder, with and without renames. Given a URL, it runs on empty runs below
 * that, as the slow tests do with MinIO and fsspec. */
#include "checkpoint/catalog.h"
#include "checkpoint/copy.h"
#include "support/bucket.h"
#include "support/job.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

#define FIRST "000001-step-1"
#define SECOND "000002-step-2"

static const char *real_url;
static bool can_copy;
static wp_inventory source; /* the job's run, with three checkpoints */
static wp_inventory there;  /* empty at first */

static int enter(void **state) {
    int result = job_enter_memory(state);
    can_copy = true;
    job.has_frozen = true;
    job_train_to(3);
    source = (wp_inventory){.run = *WP_LOCAL("run")};
    assert_ok(wp_inventory_refresh(&source, &test_error));
    return result;
}

static int enter_folder(void **state) {
    int result = enter(state);
    assert_int_equal(mkdir("there", 0777), 0);
    there = (wp_inventory){.run = *WP_LOCAL("there")};
    assert_ok(wp_inventory_refresh(&there, &test_error));
    return result;
}

static int enter_store(void **state, const char *url) {
    int result = enter(state);
    there = (wp_inventory){0};
    assert_ok(wp_store_open(url, NULL, NULL, &there.run, &test_error));
    assert_ok(wp_inventory_refresh(&there, &test_error));
    return result;
}

static int enter_bucket(void **state) {
    static int runs;
    char url[1024];
    if (!real_url) {
        bucket_reset();
    }
    (void)snprintf(url, sizeof url, "%s/%d", real_url ? real_url : BUCKET_URL, runs++);
    return enter_store(state, url);
}

static int enter_mirror_folder(void **state) {
    return enter_store(state, "there/deeper");
}

/* As Mountpoint for S3 does. */
static int refuse_all_but_new_files(disk_call *call) {
    bool refused = call->kind == DISK_RENAME || call->kind == DISK_LINK ||
                   call->kind == DISK_LOCK || call->kind == DISK_TRUNCATE ||
                   call->kind == DISK_ALLOCATE;
    return refused && strstr(call->path, "/there/") ? ENOSYS : 0;
}

static int enter_mounted_bucket(void **state) {
    int result = enter_mirror_folder(state);
    can_copy = false;
    disk_set_rule(refuse_all_but_new_files);
    return result;
}

static int leave(void **state) {
    wp_inventory_free(&source);
    wp_inventory_free(&there);
    wp_store_close(there.run.store);
    return job_leave(state);
}

static wp_inventory_item *item_of(const wp_inventory *inventory, const char *name) {
    wp_inventory_item *item = NULL;
    assert_ok(wp_inventory_get(inventory, name, &item, &test_error));
    return item;
}

static wp_mirrored copy(const wp_inventory *from, wp_inventory *to, const char *name) {
    wp_mirrored result;
    assert_ok(wp_copy_if_missing(item_of(from, name), to, &result, &test_error));
    return result;
}

static const char *whole_steps(void) {
    const char *steps = "";
    assert_ok(wp_inventory_refresh(&there, &test_error));
    for (size_t i = 0; i < there.count; i++) {
        if (wp_item_is_whole(&there.items[i])) {
            steps = text_of("%s%s%d", steps, *steps ? " " : "", (int)there.items[i].entry->step);
        }
    }
    return steps;
}

static void a_copy_comes_back_with_the_same_bytes(void **state) {
    (void)state;
    wp_inventory back = {.run = *WP_LOCAL("back")};
    assert_ok(wp_checkpoint_pin("run/" SECOND, true, &test_error));
    assert_false(copy(&source, &there, SECOND).was_present);
    assert_true(copy(&source, &there, SECOND).was_present);
    assert_int_equal(mkdir("back", 0777), 0);
    (void)copy(&there, &back, SECOND);
    run_shell("diff -r run/" SECOND " back/" SECOND);
    wp_inventory_free(&back);
}

static void a_listing_is_by_commit_and_describes_as_the_source_does(void **state) {
    (void)state;
    (void)copy(&source, &there, SECOND);
    (void)copy(&source, &there, FIRST);
    assert_string_equal(whole_steps(), "1 2");
    assert_int_equal(there.entries.last_commit, 2);
    const wp_summary *found = &item_of(&there, SECOND)->found.summary;
    assert_memory_equal(&found->seal, &item_of(&source, SECOND)->found.summary.seal,
                        sizeof(wp_hash));
    assert_string_equal(found->about.path, text_of("%s/" SECOND, there.run.path));
    assert_null(found->about.damage);
}

static void reads_give_exactly_what_is_asked_for_or_say_why_not(void **state) {
    (void)state;
    (void)copy(&source, &there, FIRST);
    const wp_store_folder *folder = &item_of(&there, FIRST)->folder;
    const wp_store *store = folder->store;
    wp_buffer text = {0};
    wp_path_facts facts;
    char bytes[8] = "";
    assert_ok(store->read(folder, WP_MANIFEST_NAME, 2, bytes, 7, &test_error));
    assert_string_equal(bytes, "waypost");
    assert_ok(store->inspect(folder, WP_MANIFEST_NAME, &facts, &test_error));
    assert_int_equal(facts.size_bytes, path_facts("run/" FIRST "/" WP_MANIFEST_NAME).st_size);
    assert_fails(store->read(folder, WP_MANIFEST_NAME, facts.size_bytes - 1, bytes, 2, &test_error),
                 WP_CORRUPT, "truncated");
    assert_fails(store->load(folder, WP_MANIFEST_NAME, facts.size_bytes - 1, &text, &test_error),
                 WP_UNSUPPORTED, WP_MANIFEST_NAME);
    assert_ok(store->load(folder, WP_MANIFEST_NAME, facts.size_bytes, &text, &test_error));
    assert_int_equal(text.size, facts.size_bytes);
    wp_buffer_free(&text);
    assert_fails(store->load(folder, WP_NOTES_NAME, 9, &text, &test_error), WP_NOT_FOUND, "notes");
    assert_ok(store->inspect(folder, WP_NOTES_NAME, &facts, &test_error));
    assert_int_equal(facts.kind, WP_PATH_MISSING);
}

static void an_unchanged_file_is_copied_inside_the_store(void **state) {
    (void)state;
    assert_true(copy(&source, &there, FIRST).moved_bytes > JOB_FROZEN_BYTES);
    assert_in_range(copy(&source, &there, SECOND).moved_bytes - (can_copy ? 0 : JOB_FROZEN_BYTES),
                    1, JOB_FROZEN_BYTES / 10);
}

static void data_without_a_commit_is_no_checkpoint_and_is_swept(void **state) {
    (void)state;
    const wp_file_copy file = {JOB_DATA, .size_bytes = 8};
    const wp_file_copies copies = {WP_LOCAL("run/" FIRST), NULL, &file, .count = 1};
    wp_store_folder to = there.run;
    wp_path draft;
    to.path = text_of("%s/" FIRST, there.run.path);
    assert_ok(to.store->put(&to, &copies, &draft, &(uint64_t){0}, &test_error));
    (void)copy(&source, &there, SECOND);
    assert_string_equal(whole_steps(), "2");
    assert_int_equal(there.entries.count, 2);
    assert_ok(wp_inventory_sweep(&there, 2, &test_error));
    assert_string_equal(whole_steps(), "2");
    assert_int_equal(there.entries.count, 1);
}

static void shares_add_up_to_a_checkpoint(void **state) {
    (void)state;
    const wp_summary *summary = &item_of(&source, FIRST)->found.summary;
    wp_store_folder to = there.run;
    wp_path draft;
    to.path = text_of("%s/" FIRST, there.run.path);
    for (size_t i = 0; i < 2 * summary->file_count; i++) {
        const wp_file_size *listed = &summary->files[i / 2];
        const wp_file_copy file = {listed->name, .size_bytes = listed->size_bytes};
        const wp_file_copies share = {WP_LOCAL("run/" FIRST), NULL, &file, 1, .is_share = true};
        assert_ok(to.store->put(&to, &share, &draft, &(uint64_t){0}, &test_error));
        assert_string_equal(whole_steps(), "");
        to.listed = there.entries.items;
    }
    assert_int_equal(to.listed->object_count, 2);
}

static void damage_is_named_at_its_source_and_never_committed(void **state) {
    (void)state;
    flip_bits(job_data_file("run/" SECOND, false), -1, 1);
    assert_fails(
        wp_copy_if_missing(item_of(&source, SECOND), &there, &(wp_mirrored){0}, &test_error),
        WP_CORRUPT, "run/" SECOND ": ");
    assert_string_equal(whole_steps(), "");
    assert_int_equal(there.entries.count, 0);
}

static void another_checkpoint_of_the_same_number_is_left_alone(void **state) {
    (void)state;
    (void)copy(&source, &there, SECOND);
    run_shell("rm -r run/" SECOND " run/000003-step-3");
    job.now_ns += JOB_HOUR_NS;
    job_train_to(2);
    assert_ok(wp_inventory_refresh(&source, &test_error));
    assert_fails(
        wp_copy_if_missing(item_of(&source, SECOND), &there, &(wp_mirrored){0}, &test_error),
        WP_EXISTS, "two places");
}

static void notes_are_merged_and_retention_follows_them(void **state) {
    (void)state;
    const wp_metric loss = {"loss", 0.5};
    for (size_t i = 0; i < source.count; i++) {
        (void)copy(&source, &there, source.items[i].entry->name.text);
    }
    assert_ok(wp_notes_update(&item_of(&there, FIRST)->folder,
                              &(wp_notes){.metrics = &loss, .metric_count = 1}, &test_error));
    assert_string_equal(whole_steps(), "1 2 3");
    assert_ok(wp_checkpoint_pin("run/" FIRST, true, &test_error));
    assert_ok(wp_copy_notes(source.items, source.count, &there, &test_error));
    job.keep.last = 1;
    assert_ok(
        wp_inventory_retire(&there, &job.keep, wp_inventory_newest(&there)->entry, &test_error));
    assert_string_equal(whole_steps(), "1 3");
    assert_int_equal(there.entries.count, 2);
    const wp_checkpoint *first = &item_of(&there, FIRST)->found.summary.about;
    assert_true(first->pinned && first->metric_count == 1 && first->metrics[0].value == 0.5);
}

static wp_status compose_text(const void *text, wp_buffer *out, wp_error *error) {
    wp_buffer_text(out, text);
    return wp_buffer_check(out, error);
}

static wp_inventory_item *with_notes(const char *text) {
    const wp_store_folder *folder = &item_of(&there, FIRST)->folder;
    assert_ok(folder->store->replace(folder, WP_NOTES_NAME, compose_text, text, &test_error));
    assert_ok(wp_inventory_refresh(&there, &test_error));
    return item_of(&there, FIRST);
}

static void notes_of_the_users_own_are_no_damage_and_are_never_lost(void **state) {
    (void)state;
    static const char users[] = "{\"idea\": \"a lower rate\"}";
    wp_path leftover;
    wp_buffer text = {0};
    (void)copy(&source, &there, FIRST);
    assert_non_null(with_notes("{\"wayp")->found.summary.about.damage);
    wp_inventory_item *item = with_notes(users);
    assert_null(item->found.summary.about.damage);
    assert_fails(wp_notes_update(&item->folder, &(wp_notes){.sets_pin = true}, &test_error),
                 WP_EXISTS, "Rename");
    assert_ok(wp_retire(&item->folder, &item->found.summary, &leftover, &test_error));
    assert_string_equal(whole_steps(), "");
    assert_ok(wp_inventory_sweep(&there, 1, &test_error));
    assert_ok(wp_inventory_refresh(&there, &test_error));
    /* In a bucket the file lies where a pinned copy's notes would go. */
    assert_ok(wp_checkpoint_pin("run/" FIRST, true, &test_error));
    wp_status again = wp_copy(item_of(&source, FIRST), &there, &(wp_mirrored){0}, &test_error);
    assert_int_equal(again, there.run.store->is_local ? WP_OK : WP_EXISTS);
    assert_ok(wp_inventory_refresh(&there, &test_error));
    const wp_store_folder kept = {there.run.store, leftover.text, .listed = there.entries.items};
    assert_ok(kept.store->load(&kept, WP_NOTES_NAME, sizeof users, &text, &test_error));
    assert_string_equal(wp_buffer_string(&text), users);
    wp_buffer_free(&text);
}

#define CONTRACT(setup)                                                                            \
    cmocka_unit_test_setup_teardown(a_copy_comes_back_with_the_same_bytes, setup, leave),          \
        cmocka_unit_test_setup_teardown(a_listing_is_by_commit_and_describes_as_the_source_does,   \
                                        setup, leave),                                             \
        cmocka_unit_test_setup_teardown(reads_give_exactly_what_is_asked_for_or_say_why_not,       \
                                        setup, leave),                                             \
        cmocka_unit_test_setup_teardown(an_unchanged_file_is_copied_inside_the_store, setup,       \
                                        leave),                                                    \
        cmocka_unit_test_setup_teardown(data_without_a_commit_is_no_checkpoint_and_is_swept,       \
                                        setup, leave),                                             \
        cmocka_unit_test_setup_teardown(damage_is_named_at_its_source_and_never_committed, setup,  \
                                        leave),                                                    \
        cmocka_unit_test_setup_teardown(another_checkpoint_of_the_same_number_is_left_alone,       \
                                        setup, leave),                                             \
        cmocka_unit_test_setup_teardown(notes_of_the_users_own_are_no_damage_and_are_never_lost,   \
                                        setup, leave),                                             \
        cmocka_unit_test_setup_teardown(notes_are_merged_and_retention_follows_them, setup, leave)

#define MIRROR_CONTRACT(setup)                                                                     \
    CONTRACT(setup), cmocka_unit_test_setup_teardown(shares_add_up_to_a_checkpoint, setup, leave)

int main(int count, char **words) {
    const struct CMUnitTest folder[] = {CONTRACT(enter_folder)};
    const struct CMUnitTest bucket[] = {MIRROR_CONTRACT(enter_bucket)};
    const struct CMUnitTest mirrors[] = {MIRROR_CONTRACT(enter_mirror_folder),
                                         MIRROR_CONTRACT(enter_mounted_bucket)};
    real_url = count > 1 ? words[1] : NULL;
    int failures = real_url ? 0 : cmocka_run_group_tests(folder, NULL, NULL);
    failures += real_url ? 0 : cmocka_run_group_tests(mirrors, NULL, NULL);
    return failures + cmocka_run_group_tests(bucket, NULL, NULL);
}
