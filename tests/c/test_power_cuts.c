/* What was acknowledged survives a power cut at any moment, and each fsync is needed for that. */
#include "support/job.h"
#include "support/power.h"

#include <string.h>

typedef struct scenario {
    const char *name;
    void (*act)(void);                      /* works under "live" */
    bool (*is_sound)(int64_t acknowledged); /* looks under "cut" */
} scenario;

static bool unsound(const char *why) {
    wp_error_set(&test_error, WP_CORRUPT, "%s", why);
    return false;
}

/* ---- A run ----------------------------------------------------------------------------------- */

static void train_to(int last) {
    job.folder = "live/runs/a";
    job.keep.last = 1;
    assert_ok(job_open());
    for (int step = 1; step <= last; step++) {
        assert_ok(job_step());
        assert_ok(wp_run_wait(job.run, &test_error));
        power_acknowledge(step);
    }
    assert_ok(job_close());
}

static void train_three_steps(void) {
    train_to(3);
}

static void train_with_links(void) {
    job.has_frozen = true;
    job.options.blocking = true;
    train_to(2);
}

static bool run_is_sound(int64_t acknowledged) {
    job.folder = "cut/runs/a";
    job.options.blocking = true;
    if (job_open() != WP_OK) {
        return false;
    }
    int64_t step = wp_run_step(job.run);
    assert_ok(job_close());
    if (step < acknowledged || !job_holds(step)) {
        return unsound("A commit is lost.");
    }
    return job_verify_all() == WP_OK && (job_litter() == 0 || unsound("Litter is left."));
}

/* ---- Pins and later metrics ------------------------------------------------------------------ */

static void pin_and_annotate(void) {
    job.folder = "live/run";
    job_train_to(1);
    power_acknowledge(1);
    assert_ok(wp_checkpoint_pin("live/run", true, &test_error));
    power_acknowledge(2);
    assert_ok(wp_checkpoint_annotate("live/run", &(wp_metric){"score", 1}, 1, &test_error));
    power_acknowledge(3);
}

static bool notes_are_sound(int64_t acknowledged) {
    job.folder = "cut/run";
    if (job_open() != WP_OK) {
        return false;
    }
    const wp_checkpoint *found = wp_run_restored(job.run);
    int64_t reached = found ? 1 + found->pinned + (int64_t)found->metric_count : 0;
    assert_ok(job_close());
    return job_verify_all() == WP_OK && (reached >= acknowledged || unsound("A note is lost."));
}

/* ---- A one-shot save that replaces another --------------------------------------------------- */

static void save_twice(void) {
    for (int version = 1; version <= 2; version++) {
        assert_ok(job_save_to("live/models/best", version));
        power_acknowledge(version);
    }
}

static bool saved_is_sound(int64_t acknowledged) {
    int64_t version = 0;
    if (path_exists("cut/models/best") && (job_load_from("cut/models/best", &version) != WP_OK ||
                                           job_verify("cut/models/best") != WP_OK)) {
        return false;
    }
    return version >= acknowledged || unsound("A save is lost.");
}

/* ---- Conversions that replace each other ----------------------------------------------------- */

static const char *converted;

/* The sources lie outside the recorded folder. */
static void convert_twice(const char *name, uint64_t shard_bytes) {
    wp_convert_options options = {sizeof options, .shard_bytes = shard_bytes, .overwrite = true};
    converted = name;
    for (int version = 1; version <= 2; version++) {
        wp_reader *source = NULL;
        assert_ok(wp_reader_open(text_of("source-%d", version), NULL, &source, &test_error));
        assert_ok(wp_convert(source, text_of("live/%s", name), &options, &test_error));
        wp_reader_close(source);
        power_acknowledge(version);
    }
}

static void convert_to_a_file(void) {
    convert_twice("models/a.safetensors", 0);
}

static void convert_to_shards(void) {
    convert_twice("models/a", 1000);
}

static bool converted_is_sound(int64_t acknowledged) {
    int64_t version = 0;
    const char *path = text_of("cut/%s", converted);
    if (path_exists(path) && job_load_from(path, &version) != WP_OK) {
        return false;
    }
    return version >= acknowledged || unsound("A conversion is lost.");
}

/* ---- The tests ------------------------------------------------------------------------------- */

static const scenario scenarios[] = {
    {"background saves with retention", train_three_steps, run_is_sound},
    {"blocking saves with links", train_with_links, run_is_sound},
    {"a pin and a later metric", pin_and_annotate, notes_are_sound},
    {"one-shot saves", save_twice, saved_is_sound},
    {"conversions to a file", convert_to_a_file, converted_is_sound},
    {"conversions to shards", convert_to_shards, converted_is_sound},
};

/* Only the first has a writer's thread for TSan to watch. */
#ifdef __SANITIZE_THREAD__
enum { SCENARIOS = 1 };
#else
enum { SCENARIOS = sizeof scenarios / sizeof *scenarios };
#endif

static void record(const scenario *one) {
    job_reset();
    job.options.no_journal = true; /* test_journal.c cuts that */
    remove_tree("live");
    assert_ok(job_save_to("source-1", 1));
    assert_ok(job_save_to("source-2", 2));
    power_record("live");
    one->act();
    power_stop();
}

static void the_simulator_sees_every_change(void **state) {
    (void)state;
    for (const scenario *one = scenarios; one < scenarios + SCENARIOS; one++) {
        record(one);
        power_rebuild("cut");
        run_shell("diff -r live cut");
    }
}

static void what_was_acknowledged_survives_a_cut_at_any_call(void **state) {
    (void)state;
    for (const scenario *one = scenarios; one < scenarios + SCENARIOS; one++) {
        record(one);
        power_result result = power_cut_everywhere("cut", one->is_sound, POWER_ALL_SYNCS);
        if (!result.survived) {
            run_shell("find cut -printf '%p %s\\n'");
            fail_msg("%s, cut %zu: %s", one->name, result.cuts, test_error.message);
        }
        print_message("%s: %zu cuts, %zu states of the disk.\n", one->name, result.cuts,
                      result.states);
    }
}

static void without_any_one_fsync_some_cut_does_harm(void **state) {
    (void)state;
    size_t idle = 0;
    for (const scenario *one = scenarios; one < scenarios + SCENARIOS; one++) {
        record(one);
        size_t count = power_sync_count();
        assert_true(count >= 4);
        for (size_t sync = 0; sync < count; sync++) {
            if (power_cut_everywhere("cut", one->is_sound, sync).survived) {
                print_error("%s: nothing needs fsync %zu, of %s.\n", one->name, sync,
                            power_sync_path(sync));
                idle++;
            }
        }
        print_message("%s: %zu fsyncs dropped in turn.\n", one->name, count);
    }
    assert_int_equal(idle, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        job_test(the_simulator_sees_every_change),
        job_test(what_was_acknowledged_survives_a_cut_at_any_call),
        job_test(without_any_one_fsync_some_cut_does_harm),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
