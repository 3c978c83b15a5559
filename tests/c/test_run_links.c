/* Unchanged files are linked to the previous checkpoint's, and only the content decides. */
#include "support/job.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

static int enter(void **state) {
    int result = job_enter(state);
    job.has_frozen = job.supplies_frozen = true;
    return result;
}

static const char *large_file(int64_t step) {
    return job_data_file(job_checkpoint(step), true);
}

static int link_count(int64_t step) {
    return (int)path_facts(large_file(step)).st_nlink;
}

static void frozen_weights_are_stored_once_also_across_restarts(void **state) {
    (void)state;
    job_train_to(2);
    job.options.blocking = true;
    job_train_to(4);
    assert_int_equal(link_count(4), 4);
    assert_ok(job_verify_all());

    assert_ok(job_open());
    const wp_checkpoint *newest = wp_run_restored(job.run);
    assert_true(newest->size_bytes > JOB_FROZEN_BYTES);
    assert_in_range(newest->new_bytes, 1, newest->size_bytes - JOB_FROZEN_BYTES);
}

static void a_linked_file_outlives_the_checkpoint_that_wrote_it(void **state) {
    (void)state;
    job.keep.last = 2;
    job_train_to(5);
    assert_int_equal(link_count(5), 2);
    remove_tree(job_checkpoint(4));
    assert_int_equal(job_resumed_step(), 5);
}

static void a_frozen_tensor_that_changes_is_saved(void **state) {
    (void)state;
    static const size_t places[] = {0, JOB_FROZEN_BYTES / 3, JOB_FROZEN_BYTES - 1};
    job_train_to(2);
    job.supplies_frozen = false;
    for (int i = 0; i < 6; i++) {
        job.options.blocking = i % 2;
        assert_ok(job_open());
        uint8_t changed = ++job.frozen[places[i / 2]];
        assert_ok(job_step());
        assert_ok(job_close());

        assert_int_equal(link_count(3 + i), 1);
        assert_ok(job_open());
        assert_int_equal(job.frozen[places[i / 2]], changed);
        assert_ok(job_close());
    }
    assert_ok(job_verify_all());
}

static void tensors_that_stay_the_same_come_to_be_linked_without_a_hint(void **state) {
    (void)state;
    int32_t counter = 0;
    assert_ok(wp_run_open("run", &job.options, &job.run, &test_error));
    assert_ok(wp_run_add_array(job.run, "a", WP_UINT8, job.frozen, JOB_FROZEN_BYTES, &test_error));
    assert_ok(wp_run_add_array(job.run, "b", WP_INT32, &counter, 1, &test_error));
    assert_ok(wp_run_resume(job.run, &test_error));
    for (; counter < 5; counter++) {
        assert_ok(wp_run_advance(job.run, &test_error));
    }
    assert_ok(job_abandon());
    assert_true(link_count(5) >= 3);
    assert_ok(job_verify_all());
}

static void linking_can_be_turned_off(void **state) {
    (void)state;
    job.options.never_link = true;
    job_train_to(2);
    assert_int_equal(link_count(2), 1);
}

static void where_a_link_fails_the_bytes_are_written(void **state) {
    (void)state;
    static const int causes[] = {EPERM, EMLINK, EXDEV, EOPNOTSUPP};
    job_train_to(1);
    for (int i = 0; i < 4; i++) {
        disk_fail(DISK_LINK, "", causes[i]);
        job_train_to(2 + i);
        assert_int_equal(link_count(2 + i), 1);
        assert_int_equal(job_resumed_step(), 2 + i);
    }
}

static void a_save_survives_the_removal_of_the_checkpoint_before(void **state) {
    (void)state;
    assert_ok(job_open());
    assert_ok(job_step());
    assert_ok(wp_run_wait(job.run, &test_error));
    remove_tree(job_checkpoint(1));
    assert_ok(job_step());
    assert_ok(job_close());
    assert_int_equal(job_resumed_step(), 2);
}

static void save_twice_and_harm_the_link(bool quietly) {
    assert_ok(job_open());
    assert_ok(job_step());
    assert_ok(job_step());
    assert_ok(wp_run_wait(job.run, &test_error));
    const char *file = large_file(2);
    struct timespec times[] = {path_facts(file).st_atim, path_facts(file).st_mtim};
    flip_bits(file, -1000, 1);
    times[1].tv_sec += !quietly;
    assert_int_equal(utimensat(AT_FDCWD, file, times, 0), 0);
    assert_fails(job_verify(job_checkpoint(1)), WP_CORRUPT, "model/frozen");
}

static void a_file_that_was_written_to_is_not_linked_again(void **state) {
    (void)state;
    save_twice_and_harm_the_link(false);
    assert_ok(job_step());
    assert_ok(job_close());
    assert_int_equal(job_resumed_step(), 3);
}

static void a_linked_file_that_has_rotted_is_healed_within_eight_saves(void **state) {
    (void)state;
    for (int blocking = 0; blocking < 2; blocking++) {
        remove_tree("run");
        job.options.blocking = blocking;
        save_twice_and_harm_the_link(true);
        assert_int_equal(remove("run/.waypost.damaged"), 0);
        while (wp_run_step(job.run) < 2 + 8) {
            assert_ok(job_step_and_wait());
        }
        assert_ok(job_abandon());
        assert_int_equal(job.damage_reports, 1);
        assert_string_equal(job_steps(), "1 2 3 4 5 6 7 8 9 10");
        assert_ok(job_verify_all());
    }
}

static void a_file_that_a_reader_found_damaged_is_never_linked_again(void **state) {
    (void)state;
    save_twice_and_harm_the_link(true);
    assert_int_equal(link(large_file(2), "damaged"), 0);
    assert_ok(job_step());
    assert_ok(job_close());
    assert_int_equal(path_facts("damaged").st_nlink, 1);
    assert_ok(job_verify_all());
    assert_int_equal(job_litter(), 0);
}

static void a_resume_heals_any_damage_to_frozen_weights(void **state) {
    (void)state;
    static const char *const harms[] = {
        "printf x | dd bs=1 seek=9000 conv=notrunc status=none of=",
        "printf x | dd bs=1 seek=9 conv=notrunc status=none of=", "truncate -s 5000 ", "rm "};
    for (size_t i = 0; i < 2 * sizeof harms / sizeof *harms; i++) {
        remove_tree("run");
        job.supplies_frozen = i % 2;
        job.keep.last = job.supplies_frozen ? 1 + i / 2 : 2 + i / 2;
        job_train_to(7);
        run_shell(text_of("%s%s", harms[i / 2], large_file(7)));
        assert_int_equal(job_resumed_step(), 7);
        assert_contains(job.log, "healed");
        assert_ok(job_verify_all());
        assert_int_equal(job_litter(), 0);
    }
}

static size_t distinct_copies(void) {
    wp_listing *listing = NULL;
    size_t distinct = 0;
    ino_t inodes[16] = {0};
    assert_ok(wp_listing_open("run", NULL, &listing, &test_error));
    for (size_t i = 0; i < wp_listing_count(listing); i++) {
        size_t at = 0;
        inodes[distinct] = path_facts(job_data_file(wp_listing_get(listing, i)->path, true)).st_ino;
        while (inodes[at] != inodes[distinct]) {
            at++;
        }
        distinct += at == distinct;
    }
    wp_listing_free(listing);
    return distinct;
}

static _Atomic size_t written_bytes;

static int count_writes(disk_call *call) {
    written_bytes += call->kind == DISK_WRITE ? call->size : 0;
    return 0;
}

static void what_only_training_made_is_on_disk_twice_and_written_twice(void **state) {
    (void)state;
    static const wp_keep rules[] = {
        {.last = 0}, {.last = 2}, {.last = 4}, {.last = 1, .every_steps = 1000}};
    job.supplies_frozen = false;
    disk_set_rule(count_writes);
    for (size_t i = 0; i < sizeof rules / sizeof *rules; i++) {
        remove_tree("run");
        written_bytes = 0;
        job.keep = rules[i];
        job.keep.struct_size = sizeof job.keep;
        job_train_to(1);
        assert_ok(wp_checkpoint_pin("run", job.keep.last == 1, &test_error));
        for (int64_t step = 2; step < 12; step += 3) {
            job_train_to(step);
            assert_int_equal(distinct_copies(), 2);
        }
        assert_in_range(written_bytes, 2 * JOB_FROZEN_BYTES, 3 * JOB_FROZEN_BYTES);
    }
}

static void pruning_by_hand_leaves_two_copies(void **state) {
    (void)state;
    wp_listing *listing = NULL;
    job.supplies_frozen = false;
    job_train_to(6);
    job.keep.last = 2;
    assert_ok(wp_prune("run", &job.keep, false, NULL, &listing, &test_error));
    wp_listing_free(listing);
    assert_string_equal(job_steps(), "5 6");
    assert_int_equal(distinct_copies(), 2);
}

static void a_base_that_the_program_no_longer_has_gets_a_spare(void **state) {
    (void)state;
    job_train_to(3);
    assert_int_equal(distinct_copies(), 1);
    job.supplies_frozen = false;
    job_train_to(4);
    assert_int_equal(distinct_copies(), 2);
}

#define frozen_test(test) cmocka_unit_test_setup_teardown(test, enter, job_leave)

int main(void) {
    const struct CMUnitTest tests[] = {
        frozen_test(frozen_weights_are_stored_once_also_across_restarts),
        frozen_test(a_linked_file_outlives_the_checkpoint_that_wrote_it),
        frozen_test(a_frozen_tensor_that_changes_is_saved),
        frozen_test(tensors_that_stay_the_same_come_to_be_linked_without_a_hint),
        frozen_test(linking_can_be_turned_off),
        frozen_test(where_a_link_fails_the_bytes_are_written),
        frozen_test(a_save_survives_the_removal_of_the_checkpoint_before),
        frozen_test(a_file_that_was_written_to_is_not_linked_again),
        frozen_test(a_linked_file_that_has_rotted_is_healed_within_eight_saves),
        frozen_test(a_file_that_a_reader_found_damaged_is_never_linked_again),
        frozen_test(a_resume_heals_any_damage_to_frozen_weights),
        frozen_test(what_only_training_made_is_on_disk_twice_and_written_twice),
        frozen_test(pruning_by_hand_leaves_two_copies),
        frozen_test(a_base_that_the_program_no_longer_has_gets_a_spare),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
