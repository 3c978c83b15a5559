/* Random histories of saves, kills, rollbacks, pins, damage and changing rules. After each event
 * the run on disk must equal a model that is a list and the retention rules in their plainest form.
 */
#include "support/job.h"

#include <inttypes.h>
#include <math.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

enum { HISTORIES = 30, EVENTS = 60, MAX_SAVED = 8 * EVENTS };

/* Damage in a data file shows only to a resume that reads it, and is noted at the next save. */
typedef enum harm { WHOLE, HIDDEN, SEEN, KNOWN } harm;

typedef struct saved {
    uint64_t commit;
    uint64_t parent;
    int64_t step;
    int64_t version;
    double loss;
    bool pinned;
    harm harm;
} saved;

static saved list[MAX_SAVED];
static size_t count;
static wp_best best = {.metric = "loss"};
static wp_random dice;
static int64_t versions;
static saved current; /* what the open run last saved or resumed from */

static size_t roll(size_t sides) {
    return wp_random_below(&dice, sides);
}

/* ---- The model ------------------------------------------------------------------------------- */

static bool is_replaced(const saved *one) {
    for (const saved *heir = one + 1; heir < list + count; heir++) {
        if (heir->parent == one->commit && heir->step == one->step && heir->harm != KNOWN &&
            (heir->pinned || !one->pinned)) {
            return true;
        }
    }
    return false;
}

static bool is_kept(const saved *one) {
    if (one->harm == KNOWN || is_replaced(one)) {
        return one->harm == KNOWN;
    }
    int64_t period = job.keep.every_steps;
    bool opens_period = period && (one->step >= period || one->step == 0);
    bool last_finite = isfinite(one->loss);
    size_t newer = 0;
    size_t better = 0;
    for (const saved *other = list; other < list + count; other++) {
        if (other->harm == KNOWN || is_replaced(other)) {
            continue;
        }
        newer += other > one && !other->pinned;
        better += other->loss < one->loss && !other->pinned;
        last_finite &= !(other > one && isfinite(other->loss));
        opens_period &= !(period && other->step / period == one->step / period &&
                          (other->step < one->step || (other->step == one->step && other > one)));
    }
    bool among_best = job.keep.best_count && isfinite(one->loss) && better < best.count;
    return one->pinned || newer < job.keep.last || among_best || opens_period || last_finite;
}

static void change_harm(harm from, harm to) {
    for (size_t i = 0; i < count; i++) {
        list[i].harm = list[i].harm == from ? to : list[i].harm;
    }
}

static void keep_only(const bool *stays) {
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        list[kept] = list[i];
        kept += stays[i];
    }
    count = kept;
}

static void apply_rules(void) {
    bool stays[MAX_SAVED] = {false};
    change_harm(SEEN, KNOWN);
    for (size_t i = 0; i < count; i++) {
        stays[i] = is_kept(&list[i]);
    }
    keep_only(stays);
}

static void expect_resume_from_newest_whole(void) {
    current = (saved){0};
    for (size_t i = count; i-- > 0 && !current.commit;) {
        current = list[i].harm == WHOLE ? list[i] : current;
        list[i].harm = list[i].harm == HIDDEN ? SEEN : list[i].harm;
    }
}

static saved plan_save(int64_t steps) {
    return (saved){.parent = current.commit,
                   .step = current.step + steps,
                   .version = ++versions,
                   .loss = roll(8) ? wp_random_uniform(&dice) : NAN,
                   .pinned = steps == 0 && current.pinned};
}

/* ---- The disk -------------------------------------------------------------------------------- */

static const char *path_of(const saved *one) {
    return text_of("run/%06" PRIu64 "-step-%" PRIi64, one->commit, one->step);
}

static wp_listing *listing;

static size_t look(void) {
    wp_listing_free(listing);
    assert_ok(wp_listing_open("run", NULL, &listing, &test_error));
    return wp_listing_count(listing);
}

/* The model does not predict commit numbers, only that they rise. */
static bool adopt_if_committed(saved next) {
    size_t found = look();
    next.commit = found ? wp_listing_get(listing, found - 1)->commit : 0;
    if (next.commit <= (count ? list[count - 1].commit : 0)) {
        return false;
    }
    current = list[count++] = next;
    return true;
}

static void compare(void) {
    assert_int_equal(look(), count);
    for (size_t i = 0; i < count; i++) {
        const wp_checkpoint *found = wp_listing_get(listing, i);
        assert_int_equal(found->commit, list[i].commit);
        assert_int_equal(found->step, list[i].step);
        assert_int_equal(found->damage != NULL, list[i].harm == KNOWN);
        if (!found->damage) {
            assert_int_equal(found->pinned, list[i].pinned);
            assert_int_equal(found->parent_commit, list[i].parent);
            assert_memory_equal(&found->metrics[0].value, &list[i].loss, sizeof(double));
        }
    }
}

static void open_and_compare(void) {
    assert_ok(job_open());
    assert_int_equal(wp_run_step(job.run), current.step);
    assert_true(job_holds(current.version));
    /* A draft of the notes is also their lock, so only the next change of them clears it. */
    assert_int_equal(job_litter(), count_matches("run/*/notes.json.unfinished"));
}

static void save(const saved *next) {
    while (wp_run_step(job.run) < next->step) {
        assert_ok(job_step());
    }
    job_set(next->version);
    assert_ok(wp_run_metric(job.run, "loss", next->loss, &test_error));
    assert_ok(wp_run_save(job.run, &test_error));
    assert_ok(wp_run_wait(job.run, &test_error));
}

/* ---- The events ------------------------------------------------------------------------------ */

static void roll_back(void) {
    int64_t step = list[roll(count)].step;
    saved *latest = &list[count - 1];
    while (latest->step != step) {
        latest--;
    }
    wp_status status = wp_run_restore(job.run, &step, &test_error);
    assert_fails(status, latest->harm == WHOLE ? WP_OK : WP_CORRUPT, "");
    current = latest->harm == WHOLE ? *latest : current;
    latest->harm = latest->harm == HIDDEN ? SEEN : latest->harm;
    assert_true(job_holds(current.version));
}

static void train(void) {
    expect_resume_from_newest_whole();
    open_and_compare();
    for (size_t saves = 1 + roll(4); saves > 0; saves--) {
        if (count && roll(5) == 0) {
            roll_back();
        }
        saved next = plan_save((int64_t)roll(4));
        save(&next);
        assert_true(adopt_if_committed(next));
        apply_rules();
        compare();
    }
    assert_ok(job_close());
}

static saved doomed;
static long fatal_call;

static int die_at_fatal_call(disk_call *call) {
    return call->number == fatal_call ? kill(getpid(), SIGKILL) : 0;
}

static void save_and_die(void) {
    open_and_compare();
    disk_set_rule(die_at_fatal_call);
    save(&doomed);
    kill(getpid(), SIGKILL);
}

/* A killed save may have come any part of its way, but it never removes what the rules keep. */
static void get_killed(void) {
    bool stays[MAX_SAVED] = {false};
    bool seen[MAX_SAVED] = {false};
    expect_resume_from_newest_whole();
    doomed = plan_save((int64_t)roll(3));
    fatal_call = (long)roll(60 + 12 * count);
    assert_int_equal(child_run(save_and_die), 128 + SIGKILL);

    bool committed = adopt_if_committed(doomed);
    for (size_t i = 0; i < count; i++) {
        seen[i] = list[i].harm == SEEN;
    }
    change_harm(SEEN, KNOWN);
    for (size_t i = 0; i < count; i++) {
        stays[i] = path_exists(path_of(&list[i]));
        assert_true(stays[i] || (committed && !is_kept(&list[i])));
    }
    for (size_t i = 0, listed = 0; i < count; listed += stays[i++]) {
        list[i].harm = seen[i] && !wp_listing_get(listing, listed)->damage ? HIDDEN : list[i].harm;
    }
    keep_only(stays);
}

static void change_rules(void) {
    job.keep.last = 1 + roll(4);
    job.keep.every_steps = roll(2) ? 0 : 4 + (int64_t)roll(8);
    job.keep.best_count = roll(2);
    best.count = 1 + roll(3);
    job.options.blocking = roll(2);
}

static void pin_or_unpin(void) {
    saved *one = &list[roll(count)];
    if (one->harm != KNOWN) {
        one->pinned = !one->pinned;
        assert_ok(wp_checkpoint_pin(path_of(one), one->pinned, &test_error));
    }
}

/* It spares the last whole checkpoint, without which the history would be over. */
static void damage(void) {
    saved *one = &list[roll(2) ? count - 1 : roll(count)];
    size_t whole = 0;
    for (size_t i = 0; i < count; i++) {
        whole += list[i].harm == WHOLE;
    }
    if (one->harm == WHOLE && whole > 1) {
        one->harm = roll(3) ? HIDDEN : KNOWN;
        const char *name = one->harm == HIDDEN ? JOB_DATA : "manifest.json";
        flip_bits(text_of("%s/%s", path_of(one), name), -1 - (off_t)roll(100), 1U << roll(8));
    }
}

static int history = -1;

static void the_run_on_disk_follows_the_model(void **state) {
    (void)state;
    static void (*const events[])(void) = {train,      train,        train,  get_killed,
                                           get_killed, pin_or_unpin, damage, change_rules};
    job.options.every_steps = INT64_MAX;
    job.keep.best = &best;
    for (history = 0; history < HISTORIES; history++) {
        remove_tree("run");
        count = 0;
        wp_random_seed(&dice, (uint64_t)history);
        change_rules();
        train();
        for (int i = 1; i < EVENTS; i++) {
            events[roll(sizeof events / sizeof *events)]();
            compare();
        }
        for (size_t i = 0; i < count; i++) {
            wp_status expected = list[i].harm == WHOLE ? WP_OK : WP_CORRUPT;
            assert_fails(job_verify(path_of(&list[i])), expected, "");
        }
    }
    print_message("%d histories of %d events, with %" PRIi64 " saves.\n", HISTORIES, EVENTS,
                  versions);
}

static int leave(void **state) {
    if (history < HISTORIES) {
        print_error("In the history with seed %d.\n", history);
    }
    wp_listing_free(listing);
    return job_leave(state);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(the_run_on_disk_follows_the_model, job_enter_memory, leave),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
